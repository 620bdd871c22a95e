"""COCO's compressed run-length encoding, to and from a Mask.

pycocotools reads the result. It is not used here because it works on whole frames and does not validate its input.
"""

import numpy as np

from trackcore.arrays import Array
from trackcore.errors import InvalidInputError
from trackcore.kernels.jit import allocating_kernel
from trackcore.masks.mask import EMPTY_MASK, MASK_THRESHOLD, Mask

# A character is _ASCII_OFFSET plus five payload bits and a continuation bit.
_ASCII_OFFSET = 48
_PAYLOAD_BITS = 31
_SIGN_BIT = 16
_CONTINUATION_BIT = 32
_MAX_CHARACTERS_PER_RUN = 13


@allocating_kernel
def _encode_run_lengths(run_lengths: Array) -> Array:
    """Write each run length, less the one two before it, in groups of five bits, least significant first."""
    text = np.empty(_MAX_CHARACTERS_PER_RUN * len(run_lengths), np.uint8)
    text_length = 0
    for i in range(len(run_lengths)):
        delta = run_lengths[i] - (run_lengths[i - 2] if i > 2 else 0)
        has_more = True
        while has_more:
            group = delta & _PAYLOAD_BITS
            delta >>= 5
            has_more = delta != (-1 if group & _SIGN_BIT else 0)
            text[text_length] = _ASCII_OFFSET + group + (_CONTINUATION_BIT if has_more else 0)
            text_length += 1
    return text[:text_length]


@allocating_kernel
def _decode_run_lengths(text: Array) -> Array:
    """Return the run lengths, or an empty array if `text` is malformed."""
    run_lengths = np.empty(len(text), np.int64)
    run_count = 0
    delta = 0
    shift = 0
    for character in text:
        group = int(character) - _ASCII_OFFSET
        if not 0 <= group < 64 or shift > 30:
            return run_lengths[:0]
        delta |= (group & _PAYLOAD_BITS) << shift
        shift += 5
        if not group & _CONTINUATION_BIT:
            delta -= (group & _SIGN_BIT) << (shift - 4)  # sign extension
            run_lengths[run_count] = delta + (run_lengths[run_count - 2] if run_count > 2 else 0)
            run_count += 1
            delta = 0
            shift = 0
    is_truncated = shift > 0
    return run_lengths[: 0 if is_truncated else run_count]


def encode(mask: Mask, height: int, width: int) -> str:
    """Return COCO's `counts` text for `mask` in an image of `height` x `width` pixels."""
    left = max(mask.left, 0)
    right = min(mask.region[2], width)
    column_major = mask.extract_region((left, 0, right, height)).T.ravel() > MASK_THRESHOLD
    run_starts = np.flatnonzero(np.diff(column_major, prepend=False, append=False)) + left * height
    run_lengths = np.diff(run_starts[run_starts < height * width], prepend=0, append=height * width)
    return _encode_run_lengths(run_lengths).tobytes().decode()


def decode(text: str, height: int, width: int) -> Mask:
    """Parse COCO's `counts` text. Raises InvalidInputError unless it covers exactly `height` x `width` pixels."""
    run_lengths = _decode_run_lengths(np.frombuffer(text.encode(), np.uint8))
    if len(run_lengths) == 0 or run_lengths.min() < 0 or run_lengths.sum() != height * width:
        raise InvalidInputError(f"mask counts {text[:20]!r} are not a run-length encoding of a {width}x{height} image")
    if len(run_lengths) % 2 == 0:
        run_lengths = np.append(run_lengths, 0)
    if len(run_lengths) == 1:
        return EMPTY_MASK
    # Skip the background columns on both sides, so that only the patch is allocated.
    left = int(run_lengths[0] // height)
    run_lengths[0] %= height
    run_lengths[-1] %= height
    is_foreground_run = np.arange(len(run_lengths)) % 2 == 1
    columns = np.repeat(is_foreground_run, run_lengths).reshape(-1, height)
    return Mask.from_array(columns.T, left)
