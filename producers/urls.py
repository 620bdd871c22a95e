"""Parsing and redacting URLs. Everything but the scheme, the host and the port may be a secret."""

import os
import re
from pathlib import Path, PurePath
from urllib.parse import quote

_REDACTED = "..."
_URL = re.compile(r"(?P<scheme>[a-zA-Z][\w+]*)://(?:(?P<userinfo>.*)@)?(?P<host>[^/?#]*)(?P<rest>.*)", re.DOTALL)
_HOST_AND_PORT = re.compile(r"(?:\[[0-9a-fA-F:.]+\]|[\w.-]+)(?::\d{1,5})?")
_URL_DELIMITER = re.compile(r"[:@?=&;#]")
_LOCAL_SCHEMES = ("sim", "webcam")  # their URLs hold no secret
_TRAILING_PUNCTUATION = ":,;.)'\""
_NETWORK_SCHEME = re.compile(r"\b(?:rtsp|rtmp|http)s?(?=[:;]?[/\\]|:\w)", re.IGNORECASE)
# A login, a query, or a path after an IPv4 address or a port.
_SECRET_URL_PART = re.compile(r":[^:@]*@|\?[^?=]*=|(?:\d\.\d+\.\d+\.|\w:)\d{1,5}/.")


def get_url_scheme(source: str) -> str | None:
    """In lower case, or None if `source` is not a URL."""
    match = _URL.fullmatch(source)
    return match["scheme"].lower() if match else None


def _parse_url(url: str) -> re.Match[str]:
    match = _URL.fullmatch(url)
    assert match, "the caller checks get_url_scheme first"
    return match


def _get_public_host(match: re.Match[str]) -> str | None:
    """None if the text in the host's position may be part of a secret: after an @ in the path, or before a lost @."""
    is_certain = not re.search(r"[/?#]", match["userinfo"] or "") and _HOST_AND_PORT.fullmatch(match["host"])
    return match["host"] if is_certain else None


def get_url_origin(url: str) -> str:
    """The part of `url` that may be shown: its scheme, host and port."""
    match = _parse_url(url)
    if match["scheme"].lower() == "webcam":
        return url
    return f"{match['scheme']}://{_get_public_host(match) or _REDACTED}"


def get_default_camera_name(url: str) -> str | None:
    """A network camera is named after its host and port, since its path may be a stream key."""
    match = _parse_url(url)
    if match["scheme"] in _LOCAL_SCHEMES:
        return "-".join([match["scheme"], *re.findall(r"\w+", match["host"] + match["rest"].partition("?")[0])])
    host = _get_public_host(match)
    return host and host.replace(":", "-")


def escape_credentials(url: str) -> str:
    """Percent-encode the characters of a password that would otherwise end it."""
    match = _parse_url(url)
    is_at_sign_in_query = re.search(r"/.*=", match["userinfo"] or "")
    if not match["userinfo"] or is_at_sign_in_query:
        return url
    return f"{match['scheme'].lower()}://{quote(match['userinfo'], safe=':%')}@{match['host']}{match['rest']}"


def redact_missing_path(text: str, base_directory: Path = Path()) -> str:
    """A path that does not exist may be a mistyped URL. Returns it cut off before whatever could be a secret.

    A path that exists relative to `base_directory`, or that cannot be a URL, is returned unchanged.
    """
    parts = PurePath(text).parts
    existing_count = 0
    while existing_count < len(parts) and os.path.lexists(base_directory.joinpath(*parts[: existing_count + 1])):
        existing_count += 1
    missing_text = "/".join(parts[existing_count:])
    has_leading_host = "/" in missing_text and (existing_count == 0 or text.startswith("//"))
    if not (has_leading_host or _URL_DELIMITER.search(missing_text)):
        return text
    public_text = "" if "@" in missing_text else re.split(r"(?<=[/:?=&;#])", missing_text, maxsplit=1)[0]
    return str(PurePath(*parts[:existing_count], public_text + _REDACTED))


def redact_urls(text: str) -> str:
    """Shorten every word of `text` that is a URL, or recognizably a mistyped one."""

    def redact_match(match: re.Match[str]) -> str:
        word = match[0].rstrip(_TRAILING_PUNCTUATION)
        return _redact_word(word) + match[0].removeprefix(word)

    return re.sub(r"\S+", redact_match, text)


def _redact_word(word: str) -> str:
    if scheme := _NETWORK_SCHEME.search(word):
        prefix = _redact_word(word[: scheme.start()])
        url = word[scheme.start() :]
        if not get_url_scheme(url):
            return f"{prefix}{scheme[0]}:{_REDACTED}"
        is_public = url.removesuffix("/") in (get_url_origin(url), f"{scheme[0]}:/")
        return prefix + (url if is_public else get_url_origin(url))
    return _REDACTED if _SECRET_URL_PART.search(word) and not word.startswith("sim://") else word
