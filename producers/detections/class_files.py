"""The files that name a data set's classes."""

import re
from collections.abc import Iterable
from pathlib import Path

from producers.sources.text_tables import read_text

MOT_CLASS_NAMES = dict(enumerate((
    "pedestrian", "person_on_vehicle", "car", "bicycle", "motorbike", "non_mot_vehicle", "static_person", "distractor",
    "occluder", "occluder_on_ground", "occluder_full", "reflection", "crowd",
), 1))  # fmt: skip
NAME_LIST_FILES = ("classes.txt", "obj.names", "classes.names", "labels.txt")
_YAML_FILES = ("data.yaml", "dataset.yaml")
_YAML_NAMES = re.compile(r"^names:[ \t]*(?:[\[{](?P<flow>[^\]}]*)|\n(?P<block>(?:[ \t-].*\n?|\n)*))", re.MULTILINE)
_YAML_ITEM = re.compile(r"""(?:-\s+|['"]?(?P<id>\d{1,9})['"]?:\s*)?['"]?(?P<name>.*?)['"]?""")


def _read_name_list(path: Path, first_id: int) -> dict[int, str]:
    names = [line.strip() for line in read_text(path).splitlines()]
    return dict(enumerate(filter(None, names), first_id))


def read_cvat_labels(directory: Path) -> dict[int, str]:
    """Return the names in a MOT export's labels.txt, whose classes count from 1. Empty if there is none."""
    path = directory / "labels.txt"
    return _read_name_list(path, first_id=1) if path.is_file() else {}


def read_class_names(directories: Iterable[Path]) -> dict[int, str]:
    """Return the names by class ID, from 0, in the first list or YOLO data file found. Empty if there is none."""
    for directory in directories:
        for file_name in (*NAME_LIST_FILES, *_YAML_FILES):
            path = directory / file_name
            if path.is_file():
                return _read_yaml_names(path) if file_name in _YAML_FILES else _read_name_list(path, first_id=0)
    return {}


def _read_yaml_names(path: Path) -> dict[int, str]:
    """`names` is a list or a map, in flow or block style."""
    match = _YAML_NAMES.search(re.sub(r"(?m)(^|[ \t])#.*", "", read_text(path)))
    if match is None:
        return {}
    texts = match["block"].splitlines() if match["flow"] is None else match["flow"].split(",")
    items = [item for text in texts if text.strip() and (item := _YAML_ITEM.fullmatch(text.strip()))]
    return {int(item["id"] or index): item["name"] for index, item in enumerate(items)}
