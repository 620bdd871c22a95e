"""Propagating a mask from one frame to the next."""

from typing import Any, Protocol

import cv2
import numpy as np

from trackcore.arrays import Array
from trackcore.masks.mask import Mask
from trackcore.vision.images import Region, crop_image, pad_and_clip_box

_WORKING_HEIGHT = 96  # pixels
_MAX_BRIGHTNESS_ERROR = 24  # grey levels


class MaskPropagator(Protocol):
    """Follows the mask of an undetected object, as a video object segmentation model such as DeAOT does.

    One propagator serves all tracks, so whatever it remembers of an object belongs in `state`:

        class DeAotPropagator:
            def propagate_mask(self, mask, previous_image, image, state):
                engine = state or create_engine(previous_image, mask.to_array(*image.shape[:2]))
                return Mask.from_array(engine.track(image) > 0), engine
    """

    def propagate_mask(self, mask: Mask, previous_image: Array, image: Array, state: Any, /) -> tuple[Mask, Any]:
        """Find in `image` the object that `mask` covers in `previous_image`.

        Args:
            mask: The object in the previous frame. It is never empty.
            previous_image, image: Consecutive (height, width, 3) uint8 RGB frames. Do not modify them.
            state: What the previous call for this object returned. It is None on the first call, and after a
                restore, because snapshots do not store it.

        Returns:
            The mask in `image`, empty if the object is gone, and the state for the next call, which may be None.
        """


class FlowPropagator:
    """Warps the mask by dense optical flow, and drops the pixels that violate brightness constancy."""

    def propagate_mask(self, mask: Mask, previous_image: Array, image: Array, state: None) -> tuple[Mask, None]:
        long_side = max(mask.patch.shape)
        region = pad_and_clip_box(mask.region, 0.3 * long_side + 4, 0.15 * long_side + 4, previous_image)
        left, top, right, bottom = region
        width, height = right - left, bottom - top
        working_width = min(max(round(_WORKING_HEIGHT * width / height), 32), 4 * _WORKING_HEIGHT)
        previous_grey = _crop_to_grey(previous_image, region, working_width)
        grey = _crop_to_grey(image, region, working_width)

        optical_flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)  # Threads cannot share its buffers.
        optical_flow.setFinestScale(0)
        backward_flow = optical_flow.calc(grey, previous_grey, None)  # type: ignore[call-overload]
        brightness_error = cv2.blur(cv2.absdiff(grey, _warp_by_flow(previous_grey, backward_flow)), (5, 5))
        is_inconsistent = brightness_error > _MAX_BRIGHTNESS_ERROR

        flow_scale = np.array([width / working_width, height / _WORKING_HEIGHT], np.float32)
        patch = _warp_by_flow(mask.extract_region(region), cv2.resize(backward_flow, (width, height)) * flow_scale)
        patch[cv2.resize(is_inconsistent.view(np.uint8), (width, height)) > 0] = 0
        return Mask.from_soft_patch(patch, left, top, mask.score), None


def _crop_to_grey(image: Array, region: Region, working_width: int) -> Array:
    grey = cv2.cvtColor(crop_image(image, region), cv2.COLOR_RGB2GRAY)
    return cv2.resize(grey, (working_width, _WORKING_HEIGHT), interpolation=cv2.INTER_AREA)


def _warp_by_flow(image: Array, backward_flow: Array) -> Array:
    return cv2.remap(image, backward_flow, None, cv2.INTER_LINEAR | cv2.WARP_RELATIVE_MAP)
