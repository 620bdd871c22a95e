"""Recognizing a table's columns by their names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from producers.detections.table import BoxFormat

# Each pattern matches a whole name after `_normalize_name`. A role takes the first pattern that matches a column.
_ROLE_PATTERNS = {
    "frame": ("frame(s|id|no|nr|num|number|idx|index|count)?", "(image|img)(id|no|num|number|idx|index)"),
    "image": ("(image|img|file|frame)(name|path|file|filename)", "image|img|file|path"),
    "seconds": ("(frame|video)?(time|timestamp|ts|t|ptstime)(s|sec|secs|seconds)?|sec|secs|seconds",),
    "milliseconds": ("(frame|video)?(time|timestamp|ts|t|pos)?(ms|msec|millis|milliseconds)",),
    "camera": ("(camera|cam|video|clip|sequence|seq)(id|name|file|path)?",),
    "track": ("(track|tracker|object|obj|target)?id",),
    "score": ("score|conf|confidence", ".*(score|conf|prob|certainty|likelihood).*"),
    "class_id": ("(class|cls|category|cat|label)(id|idx|index|no|num|number)",),
    "class_name": ("(class|cls|category|cat|label|object)name", "name"),
    "class": ("class|classes|cls|category", "label|labels", "type|object|objecttype|objectclass"),
    "left": ("x1|xmin|minx|left|xleft|xtl|tlx|topleftx|startx|xstart|l",),
    "top": ("y1|ymin|miny|top|ytop|ytl|tly|toplefty|starty|ystart",),
    "right": ("x2|xmax|maxx|right|xright|xbr|brx|bottomrightx|endx|xend",),
    "bottom": ("y2|ymax|maxy|bottom|ybottom|ybr|bry|bottomrighty|endy|yend",),
    "centre_x": ("cx|xc|xcent(er|re)|cent(er|re|roid)x|xmid|midx",),
    "centre_y": ("cy|yc|ycent(er|re)|cent(er|re|roid)y|ymid|midy",),
    "width": ("w", "width"),
    "height": ("h", "height"),
    "x0": ("x0",),
    "y0": ("y0",),
    "x": ("x",),
    "y": ("y",),
    "image_width": ("(image|img|frame)(w|width)",),
    "image_height": ("(image|img|frame)(h|height)",),
}
_BOX_LAYOUTS: tuple[tuple[tuple[str, str, str, str], BoxFormat], ...] = (
    (("left", "top", "right", "bottom"), "corners"),
    (("x0", "y0", "left", "top"), "corners"),  # x0, y0, x1, y1
    (("x", "y", "right", "bottom"), "corners"),
    (("left", "top", "width", "height"), "top_left"),
    (("x0", "y0", "width", "height"), "top_left"),
    (("centre_x", "centre_y", "width", "height"), "centre"),
    (("x", "y", "width", "height"), "unspecified"),
)
_BOX_PREFIX = re.compile("^(boundingbox|bbox|box|bb|rect|roi)")
_UNIT_SUFFIX = re.compile("(px|pixel|pixels|norm|normali[sz]ed|rel)$")


@dataclass(frozen=True)
class Columns:
    names: Sequence[str]  # as written
    index_by_role: dict[str, int]
    box_indices: list[int]
    box_format: BoxFormat
    duplicate_name: str | None  # of a column that has the same role as another


def _normalize_name(name: str) -> str:
    return _UNIT_SUFFIX.sub("", re.sub("[^a-z0-9]", "", name.casefold()))


def find_columns(names: Sequence[str]) -> Columns | None:
    """Return None unless `names` include the four columns of a box."""
    keys = [_normalize_name(name[:100]) for name in names]
    index_by_role = {}
    duplicate_name = None
    for role, patterns in _ROLE_PATTERNS.items():
        # bbox_width takes precedence over width, which may then be the image's.
        prefixed_keys = [_BOX_PREFIX.sub("", key) if _BOX_PREFIX.match(key) else "" for key in keys]
        for candidates in (prefixed_keys, keys):
            for pattern in patterns:
                indices = [index for index, key in enumerate(candidates) if key and re.fullmatch(pattern, key)]
                if indices and role not in index_by_role:
                    index_by_role[role] = indices[0]
                    if len(indices) > 1 and (role == "score" or keys[indices[0]] == keys[indices[1]]):
                        duplicate_name = names[indices[1]]
    for roles, box_format in _BOX_LAYOUTS:
        if all(role in index_by_role for role in roles):
            return Columns(names, index_by_role, [index_by_role[role] for role in roles], box_format, duplicate_name)
    return None
