"""The form in which every reader returns a file's detections."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from trackcore.arrays import Array

# "unspecified" is x, y, width, height, where x and y are either the top left corner or the centre.
type BoxFormat = Literal["corners", "top_left", "centre", "unspecified"]


@dataclass
class DetectionTable:
    """Rows in the file's own order and units.

    Attributes:
        keys: (n,) Each row's frame: its number, its time in seconds, or an index into `image_names`.
        first_frame: The number of the first frame, if the format defines it. A frame 0 overrides it.
        image_names: The file names of the images, including those that have no detection.
        image_sizes: (n, 2) The width and height of the image that each box refers to, if the file gives them.
        class_ids: (n,) None if the file has no classes.
        class_names: By class ID; it may lack some or all.
        person_class_id: The class that is a person by the format's convention, unless the file names its classes.
    """

    path: Path
    keys: Array
    boxes: Array  # (n, 4)
    box_format: BoxFormat
    scores: Array
    key_type: Literal["number", "seconds", "image"] = "number"
    first_frame: int | None = None
    image_names: list[str] = field(default_factory=list)
    image_sizes: Array | None = None
    class_ids: Array | None = None
    class_names: dict[int, str] = field(default_factory=dict)
    person_class_id: int = 0
