"""Detects a hard cut: two consecutive images that both have structure, and share none of it."""

import cv2
import numpy as np

from trackcore.arrays import Array
from trackcore.kernels.jit import allocating_kernel
from trackcore.vision.grey_kernels import downsample_by_four

_MIN_MEAN_DIFFERENCE = 2.0  # grey levels
_MAX_LETTERBOX_LEVEL = 20
_THUMBNAIL_STRIDE = 4  # the lengths below are in thumbnail pixels
_MIN_SAME_VIEW_CORRELATION = 0.9
_STRUCTURE_SIGMA = 4.0
_MIN_STRUCTURE_VARIANCE = 1.0  # grey levels squared
_DETAIL_SIGMA = 1.5
_CONTRAST_SIGMA = 3.0
_CONTRAST_FLOOR = 0.25  # grey levels squared; it keeps the quantization noise of flat regions from being amplified
_MIN_BACKGROUND_RATIO = 0.25
_MIN_MATCH_Z_SCORE = 12.0  # unrelated views reach about 10 at their best shift
_ZOOM_FACTORS = (1.0, 1.08, 1 / 1.08, 1.17, 1 / 1.17, 1.26, 1 / 1.26)
_ROLL_DEGREES = (4.0, -4.0, 8.0, -8.0)
_WARPS = [(0.0, zoom) for zoom in _ZOOM_FACTORS] + [(roll, 1.0) for roll in _ROLL_DEGREES]


@allocating_kernel
def is_correlated(previous_grey: Array, grey: Array, background: Array) -> bool:
    """A cheap test that rules out a cut on nearly every frame: the correlation of two thumbnails, without a shift.

    The arguments are those of `is_scene_cut`. Black bars are left out, since every view shares them.
    """
    height = grey.shape[0] // _THUMBNAIL_STRIDE
    width = grey.shape[1] // _THUMBNAIL_STRIDE
    previous_thumbnail = downsample_by_four(previous_grey, width, height, 0, 255)
    thumbnail = downsample_by_four(grey, width, height, 0, 255)
    mask_stride = background.shape[1] // width
    count = previous_sum = current_sum = difference_sum = np.int64(0)
    previous_square_sum = current_square_sum = product_sum = np.int64(0)
    for row in range(height):
        for column in range(width):
            previous = np.int64(previous_thumbnail[row, column])
            current = np.int64(thumbnail[row, column])
            if background[row * mask_stride, column * mask_stride] and max(previous, current) > _MAX_LETTERBOX_LEVEL:
                count += 1
                previous_sum += previous
                current_sum += current
                previous_square_sum += previous * previous
                current_square_sum += current * current
                product_sum += previous * current
                difference_sum += abs(current - previous)
    previous_std = np.sqrt(count * previous_square_sum - previous_sum**2)
    current_std = np.sqrt(count * current_square_sum - current_sum**2)
    covariance = count * product_sum - previous_sum * current_sum
    is_unchanged = difference_sum < _MIN_MEAN_DIFFERENCE * count
    return bool(is_unchanged or covariance >= _MIN_SAME_VIEW_CORRELATION * previous_std * current_std)


def is_scene_cut(previous_grey: Array, grey: Array, background: Array) -> bool:
    """Return whether two uint8 images of one size, for which `is_correlated` is false, show different views.

    The comparison ignores brightness and contrast, and searches over shifts, zoom and roll. So a flash, a change of
    lighting and a pan that leaves some of the view in the frame are not cuts. Nor is a blank or noise-only image.

    Args:
        previous_grey, grey: At the working size.
        background: uint8, of the same size or half of it; 0 on the objects that move on their own.
    """
    region = _find_picture_region(previous_grey, grey)
    background = cv2.resize(background, grey.shape[::-1], interpolation=cv2.INTER_NEAREST)
    mask = np.ascontiguousarray(background[region][::_THUMBNAIL_STRIDE, ::_THUMBNAIL_STRIDE])
    if np.count_nonzero(mask) <= _MIN_BACKGROUND_RATIO * background.size / _THUMBNAIL_STRIDE**2:
        return False
    previous_grey = cv2.blur(previous_grey[region], (3, 3))
    grey = cv2.blur(grey[region], (3, 3))
    previous_thumbnail = _create_thumbnail(previous_grey)
    thumbnail = _create_thumbnail(grey)
    previous_detail = _normalize_detail(previous_thumbnail) * mask
    detail = _normalize_detail(thumbnail) * mask
    products = previous_detail * detail
    unshifted_z_score = products.sum() / max(float(np.linalg.norm(products)), 1)
    if unshifted_z_score >= _MIN_MATCH_Z_SCORE:  # It spares the search on most frames of a moving camera.
        return False
    if not (_has_structure(previous_grey, previous_thumbnail, mask) and _has_structure(grey, thumbnail, mask)):
        return False
    return all(_compute_match_z_score(previous_detail, detail, *warp) < _MIN_MATCH_Z_SCORE for warp in _WARPS)


def _find_picture_region(previous_grey: Array, grey: Array) -> tuple[slice, slice]:
    """Return the rows and columns inside any black bars, in whole thumbnail pixels. Every view shares the bars."""
    stride = _THUMBNAIL_STRIDE
    is_lit = np.maximum(previous_grey[::stride, ::stride], grey[::stride, ::stride]) > _MAX_LETTERBOX_LEVEL
    left, top, width, height = cv2.boundingRect(is_lit.view(np.uint8))
    rows = slice((top + 1) * stride, max(top + height - 2, 0) * stride)
    columns = slice((left + 1) * stride, max(left + width - 2, 0) * stride)
    return rows, columns


def _create_thumbnail(grey: Array) -> Array:
    scale = 1 / _THUMBNAIL_STRIDE
    return cv2.resize(grey, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA).astype(np.float32)


def _blur_image(image: Array, sigma: float) -> Array:
    return cv2.GaussianBlur(image, (0, 0), sigma)


def _has_structure(grey: Array, thumbnail: Array, mask: Array) -> bool:
    """Sensor noise has more variance within a thumbnail pixel than between neighbouring ones. A scene has less."""
    fine_variance = (
        _create_thumbnail(np.square(grey, dtype=np.float32)) - _create_thumbnail(grey.astype(np.float32)) ** 2
    )
    coarse_variance = (thumbnail - _blur_image(thumbnail, _STRUCTURE_SIGMA)) ** 2
    is_background = mask.view(bool)
    noise_variance = max(float(np.median(fine_variance[is_background])), _MIN_STRUCTURE_VARIANCE)
    return bool(np.median(coarse_variance[is_background]) > noise_variance / 2)


def _normalize_detail(thumbnail: Array) -> Array:
    """Return the high frequencies at unit local contrast, so that every textured region counts equally."""
    detail = thumbnail - _blur_image(thumbnail, _DETAIL_SIGMA)
    return np.asarray(detail / np.sqrt(_blur_image(detail**2, _CONTRAST_SIGMA) + _CONTRAST_FLOOR))


def _compute_match_z_score(previous_detail: Array, detail: Array, roll_degrees: float, zoom: float) -> float:
    """Return the highest cross-correlation over all shifts, in standard deviations of that of independent pixels."""
    height, width = detail.shape
    warp = cv2.getRotationMatrix2D((width / 2, height / 2), roll_degrees, zoom)
    warped = cv2.warpAffine(previous_detail, warp, (width, height))
    padded = np.pad(detail, ((height // 2, height // 2), (width * 3 // 4, width * 3 // 4)))
    correlations = cv2.matchTemplate(padded, warped, cv2.TM_CCORR)
    variances = cv2.matchTemplate(padded**2, warped**2, cv2.TM_CCORR)
    return float((correlations / np.sqrt(np.maximum(variances, 1))).max())
