"""Replacing whatever may be secret in a camera's URL with ${VARIABLE} references."""

import re

from producers.urls import get_url_origin, get_url_scheme

_REFERENCE = re.compile(r"(\$\{\w+\})")
_LOCAL_SCHEMES = ("sim", "webcam")

# Nothing marks a key in a path or a query, so only separators, short numbers and these words are taken to be public.
_PUBLIC_WORDS = (
    "amp|axis|back|cam|camera|cgi|ch|channels?|door|entrance|front|h26[45]|index|left|live|m3u8|main|media|mjpe?g|mp4"
    "|preview|profile|realmonitor|right|sdp|stream|streaming|sub|subtype|video|view"
)
_PUBLIC_TEXT = re.compile(rf"(?:[/?&=._-]|\d{{1,3}}(?!\d)|{_PUBLIC_WORDS})*", re.IGNORECASE)
_MAX_PUBLIC_LENGTH = 60


class SecretReplacer:
    """Rewrites sources. `variables` collects each new variable's name, with a description of its value."""

    def __init__(self, reserved_text: str = "") -> None:
        """A variable that `reserved_text` already refers to is not used again."""
        self._reserved_references = set(_REFERENCE.findall(reserved_text))
        self.variables: dict[str, str] = {}

    def create_reference(self, camera: str, suffix: str, description: str) -> str:
        """A ${VARIABLE} with a name that is unique, and valid in a shell."""
        stem = "_".join(["CAMERA", *re.findall(r"[A-Z0-9]+", camera.upper().removeprefix("CAMERA")), suffix])
        name = stem
        count = 1
        while name in self.variables or f"${{{name}}}" in self._reserved_references:
            count += 1
            name = f"{stem}_{count}"
        self.variables[name] = description
        return f"${{{name}}}"

    def replace_secrets(self, camera: str, url: str) -> str:
        """`url` with references for its login, and for a path or query that may hold a key. References stay."""
        if get_url_scheme(url) in _LOCAL_SCHEMES:
            return url
        if get_url_origin(_REFERENCE.sub("1", url)).endswith("..."):  # what looks like the host may be secret
            return self.create_reference(camera, "URL", "the whole URL")
        scheme, _, remainder = url.partition("://")
        login, at_sign, address = remainder.rpartition("@")
        host = re.split(r"[/?#]", address, maxsplit=1)[0]
        login = self._replace_login(camera, login)
        path = self.replace_literal_secrets(camera, address.removeprefix(host))
        return f"{scheme}://{login}{at_sign}{host}{path}"

    def _replace_login(self, camera: str, login: str) -> str:
        user, colon, password = login.partition(":")
        if not login or _REFERENCE.fullmatch(password):
            return login
        if not _REFERENCE.fullmatch(user):
            user = self.create_reference(camera, "USER", "the user name, not percent-encoded")
        if password:
            password = self.create_reference(camera, "PASSWORD", "the password, not percent-encoded")
        return f"{user}{colon}{password}"

    def replace_literal_secrets(self, camera: str, url_part: str) -> str:
        """`url_part` with a reference for each stretch of text between its own references that may hold a key."""
        parts = _REFERENCE.split(url_part)  # literal text at even indices, references at odd ones
        for index in range(0, len(parts), 2):
            is_before_reference = index + 1 < len(parts)
            text = re.sub(r"\w+=$", "", parts[index]) if is_before_reference else parts[index]
            if not _is_public(text):
                description = "the text that it replaces in the URL" if len(parts) > 1 else "all that follows the host"
                parts[index] = self.create_reference(camera, "PATH", f"{description}, with any leading /")
        return "".join(parts)


def _is_public(text: str) -> bool:
    return len(text) <= _MAX_PUBLIC_LENGTH and _PUBLIC_TEXT.fullmatch(text) is not None
