"""Resolving the classes that a user asks for against those that a source of detections has."""

from collections.abc import Mapping, Sequence

PERSON = "person"
_PERSON_SYNONYMS = ("person", "persons", "people", "pedestrian", "pedestrians", "human", "humans")
_MAX_LISTING_LENGTH = 1000


def is_person_class(name: str) -> bool:
    return name.strip().casefold() in _PERSON_SYNONYMS


def find_class_ids(class_names: Mapping[int, str], requested_name: str) -> list[int]:
    """Return the IDs that a name, a number or "all" selects. "person" also selects synonyms such as "pedestrian"."""
    key = requested_name.casefold()
    if key == "all":
        return sorted(class_names)
    if key.isdecimal() and int(key) in class_names:
        return [int(key)]
    return [
        class_id
        for class_id, name in class_names.items()
        if name.casefold() == key or (key == PERSON and is_person_class(name))
    ]


def describe_missing_class(class_names: Mapping[int, str], requested_names: Sequence[str]) -> str:
    """Return the end of a sentence such as "the detector has ..."."""
    known_names = ", ".join(sorted(set(class_names.values()) - {"N/A"}))
    return f"no class {requested_names[0]!r}; it has {known_names[:_MAX_LISTING_LENGTH]}. Choose with --classes"
