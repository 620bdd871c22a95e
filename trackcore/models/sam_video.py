"""SAM 2.1's video memory as a mask propagator."""

from typing import Any, NamedTuple

from trackcore.arrays import Array
from trackcore.masks.mask import MASK_THRESHOLD, Mask
from trackcore.models.hub import download_model, import_optional, load_pretrained
from trackcore.models.runtimes import Device
from trackcore.models.sam import CROP_INPUT_SIDE, SquareCrop, set_input_side

_CROP_CONTEXT_RATIO = 1.5
_MEMORY_FRAME_COUNT = 16  # The model attends to no older frame.
_OBJECT_ID = 1


class SamVideoState(NamedTuple):
    session: Any  # a transformers.Sam2VideoInferenceSession
    frame_index: int  # of the next frame


class SamVideoPropagator:
    """Each track has its own inference session, on a crop that moves with its mask."""

    def __init__(self, model: str) -> None:
        directory = download_model(model)
        self._device = Device()
        self.device_description = self._device.description
        config = load_pretrained("Sam2VideoConfig", directory, model)
        set_input_side(config, CROP_INPUT_SIDE)
        config.image_size = CROP_INPUT_SIDE
        config.memory_attention_rope_feat_sizes = [CROP_INPUT_SIDE // 16] * 2
        self._model = self._device.move_to_device(load_pretrained("Sam2VideoModel", directory, model, config=config))
        self._session_class = import_optional("transformers").Sam2VideoInferenceSession

    def propagate_mask(
        self, mask: Mask, previous_image: Array, image: Array, state: SamVideoState | None
    ) -> tuple[Mask, SamVideoState]:
        crop = SquareCrop.from_box(mask.box, CROP_INPUT_SIDE, _CROP_CONTEXT_RATIO)
        if state is None:
            state = SamVideoState(self._create_session(mask, crop, previous_image), frame_index=1)
        session, frame_index = state
        outputs = self._run_model(session, frame_index, crop, image)
        logits = outputs.pred_masks[0, 0].float().cpu().numpy()
        expired_index = frame_index - _MEMORY_FRAME_COUNT
        session.output_dict_per_obj[0]["non_cond_frame_outputs"].pop(expired_index, None)
        session.frames_tracked_per_obj[0].pop(expired_index, None)
        return crop.decode_mask(logits, mask.score, image), SamVideoState(session, frame_index + 1)

    def _create_session(self, mask: Mask, crop: SquareCrop, image: Array) -> Any:
        """Start a session with `mask` as the prompt of frame 0."""
        device = self._device
        session = self._session_class(
            inference_device=device.name, inference_state_device=device.name, dtype=device.dtype
        )
        foreground = crop.resize_to_input(mask.extract_region(crop.region)) > MASK_THRESHOLD
        mask_prompt = device.torch.from_numpy(foreground)[None, None].float()
        session.add_mask_inputs(session.obj_id_to_idx(_OBJECT_ID), 0, mask_prompt)
        session.obj_with_new_inputs = [_OBJECT_ID]
        self._run_model(session, 0, crop, image)
        return session

    def _run_model(self, session: Any, frame_index: int, crop: SquareCrop, image: Array) -> Any:
        pixel_values = self._device.upload_images(crop.extract_input(image)[None])
        outputs = self._device.run(self._model, session, frame_index, pixel_values)
        session.processed_frames.clear()
        return outputs
