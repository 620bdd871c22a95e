"""det/embeddings.npy: an appearance vector for each row of a MOTChallenge sequence's det.txt."""

from pathlib import Path

import numpy as np

from producers.sources.base import SourceError
from trackcore.arrays import Array

MAX_EMBEDDING_LENGTH = 4096
_CHUNK_ROW_COUNT = 4096  # Rows converted at once, so that a large file needs no float64 copy.


def read_embeddings(path: Path, row_count: int, row_indices: Array) -> Array:
    """Read the embeddings of some rows of det.txt.

    Args:
        path: A .npy file of shape (row_count, length). It is memory-mapped, which never unpickles.
        row_count: The number of rows in det.txt.
        row_indices: The rows to return, in order.

    Returns:
        (len(row_indices), length) little-endian float16 unit vectors. A row that is zero or not finite becomes zero,
        which means unknown.

    Raises:
        SourceError: The file is unreadable, or has the wrong type or shape.
    """
    try:
        table = np.lib.format.open_memmap(path, mode="r")
    except Exception as error:  # numpy parses the header as Python, which can raise almost anything
        raise SourceError(f"{path} is not a .npy file of numbers: {error}") from error
    if table.dtype.kind not in "fiu":
        raise SourceError(f"{path} must hold real numbers, but its dtype is {table.dtype}")
    if table.ndim != 2 or not 1 <= table.shape[1] <= MAX_EMBEDDING_LENGTH:
        raise SourceError(
            f"{path} must have the shape (rows, length) with a length from 1 to {MAX_EMBEDDING_LENGTH}, "
            f"but has {table.shape}"
        )
    if len(table) != row_count:
        raise SourceError(f"{path} has {len(table)} rows, but det.txt has {row_count}: each detection needs one row")
    embeddings = np.empty((len(row_indices), table.shape[1]), "<f2")
    for start in range(0, len(row_indices), _CHUNK_ROW_COUNT):
        chunk = slice(start, start + _CHUNK_ROW_COUNT)
        vectors = table[row_indices[chunk]].astype(np.float64)
        with np.errstate(all="ignore"):
            embeddings[chunk] = np.nan_to_num(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
    return embeddings
