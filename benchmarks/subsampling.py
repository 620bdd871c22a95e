"""Copies MOTChallenge sequences at a lower frame rate, without video or camera motion."""

import configparser
from pathlib import Path

import numpy as np

from producers.sources.text_tables import read_table

_COLUMN_COUNT_BY_FILE = {"det/det.txt": 7, "gt/gt.txt": 9}


def subsample_sequence(sequence: Path, output_directory: Path, fps: float) -> Path:
    """Write every nth frame of `sequence`, at about `fps`, under `output_directory`. Returns the copy's path."""
    parser = configparser.ConfigParser()
    parser.read(sequence / "seqinfo.ini")
    info = parser["Sequence"]
    stride = max(1, round(float(info["frameRate"]) / fps))
    copy = output_directory / sequence.name
    for name, column_count in _COLUMN_COUNT_BY_FILE.items():
        table = read_table(sequence / name, column_count)
        table = table[(table[:, 0] - 1) % stride == 0]
        table[:, 0] = (table[:, 0] - 1) // stride + 1
        (copy / name).parent.mkdir(parents=True)
        np.savetxt(copy / name, table, fmt="%.8g", delimiter=",")
    info["frameRate"] = f"{float(info['frameRate']) / stride:g}"
    info["seqLength"] = str((int(info["seqLength"]) - 1) // stride + 1)
    with (copy / "seqinfo.ini").open("w") as file:
        parser.write(file)
    return copy
