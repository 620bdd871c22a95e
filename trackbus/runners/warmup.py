"""Compiling the kernels before real frames wait for them."""

import atexit
import contextlib
import gc
import logging
import sys
import threading
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock
from numba.core import event as numba_events

from consumers.stage import Stage
from producers.config import CameraConfig
from producers.multiplexer import SourceConfig, SourceMultiplexer
from trackbus.config.resolution import PipelineConfig
from trackbus.factory import create_stage
from trackbus.runners.local import Pipeline
from trackbus.topology import STAGES, get_roles_through
from trackcore.kernels.geometry import is_valid_box
from trackcore.l1.box_tracker import NO_EMBEDDINGS, NO_MOTION, BoxTracker
from trackcore.l1.configs import BYTETRACKMASK
from trackcore.masks.box_fitting import BoxFitter
from trackcore.models.candidate_selection import select_candidates
from trackcore.models.progress import call_in_daemon_thread, log_progress
from trackcore.vision.camera_motion import SPARSE_FEATURES, estimate_camera_motion
from trackcore.vision.embeddings import NO_INSTANCE_MAP
from trackcore.vision.grey_kernels import downsample_by_four, get_read_only_view
from trackcore.vision.guided_flow import shift_boxes_by_guided_flow
from trackcore.vision.visibility import compute_visibility

log = logging.getLogger("trackbus")

_LOCK_TIMEOUT_SECONDS = 180.0
_SCENE_SECONDS = 3.0
_SHORT_SCENE_SECONDS = 0.5


class _CompilationInterrupt(BaseException):
    """Not an Exception, so that no stage's error policy handles it."""


class _InterruptingListener(numba_events.Listener):  # type: ignore[misc]
    """Raises _CompilationInterrupt when numba starts to compile in this thread while `should_interrupt()` is true."""

    def __init__(self, should_interrupt: Callable[[], bool]) -> None:
        self._should_interrupt = should_interrupt
        self._thread = threading.current_thread()

    def on_start(self, event: object) -> None:
        if threading.current_thread() is self._thread and self._should_interrupt():
            raise _CompilationInterrupt

    def on_end(self, event: object) -> None:
        pass


def warm_up(config: PipelineConfig, roles: Collection[str], has_images: bool) -> None:
    """Run a short simulated scene through temporary stages, up to the last of `roles` that has kernels.

    If a kernel is not in numba's cache, the scene runs again under that cache's lock. So processes that start together
    compile once, and a process whose kernels are cached waits for nobody.
    """
    if kernel_roles := [role for role, spec in STAGES.items() if role in roles and spec.has_kernels]:
        run_scene = partial(_run_simulated_scene, _remove_models(config, has_images), kernel_roles[-1], has_images)
        if not _run_unless_interrupted(run_scene, should_interrupt=lambda: True):
            _compile_kernels(run_scene)
    _freeze_objects()


def create_warm_stages(config: PipelineConfig, *, has_images: bool, is_lazy: bool) -> dict[str, Stage]:
    """Return the stages of `config.roles` by role, after `warm_up`. See `create_stage` for `is_lazy` and the errors.

    The models are downloaded, exported and loaded in parallel with the kernels. With `is_lazy`, a few frames check
    that the kernels are cached, and those that they do not call are loaded by their first call.
    """
    stages_future = call_in_daemon_thread(
        lambda: {role: create_stage(role, config, is_lazy=is_lazy) for role in config.roles}
    )

    def has_failed() -> bool:
        return stages_future.done() and stages_future.exception() is not None

    run_scene = partial(_run_simulated_scene, _remove_models(config, has_images), config.roles[-1], has_images)
    check_cache = partial(run_scene, _SHORT_SCENE_SECONDS) if is_lazy else run_scene
    if not _run_unless_interrupted(check_cache, should_interrupt=lambda: True) and not has_failed():
        _run_unless_interrupted(partial(_compile_kernels, run_scene), should_interrupt=has_failed)
    stages = stages_future.result()
    _freeze_objects()
    return stages


def _run_unless_interrupted(function: Callable[[], None], should_interrupt: Callable[[], bool]) -> bool:
    """Return whether `function` completed. `should_interrupt` is called before each compilation."""
    try:
        with numba_events.install_listener("numba:compile", _InterruptingListener(should_interrupt)):
            function()
    except _CompilationInterrupt:
        return False
    return True


def _compile_kernels(run_scene: Callable[[], None]) -> None:
    log.info("compiling the tracking core, once; it takes a minute or two")
    with log_progress("compiling the tracking core"), contextlib.ExitStack() as exit_stack:
        with contextlib.suppress(OSError):  # after a timeout, or without the permission, compile without the lock
            exit_stack.enter_context(FileLock(get_compile_lock_path(), _LOCK_TIMEOUT_SECONDS))
        run_scene()
    gc.collect()


def _freeze_objects() -> None:
    gc.freeze()  # so that no later collection pauses to traverse numba's objects
    atexit.register(_unfreeze_objects_for_torch)


def _unfreeze_objects_for_torch() -> None:
    """Its extensions report frozen objects as leaks. Without it, they stay frozen: freeing them takes half a second."""
    if "torch" in sys.modules:
        gc.unfreeze()


def get_compile_lock_path() -> Path:
    """In numba's cache for this installation. One kernel's directory stands for all, which are filled together."""
    return Path(is_valid_box.stats.cache_path) / "compile.lock"  # type: ignore[attr-defined]


def _remove_models(config: PipelineConfig, has_images: bool) -> PipelineConfig:
    """A configuration that calls the same kernels, and loads no weights."""
    detect_config = replace(
        config.detect,
        detector=None,
        interval_frames=0 if config.detect.detector else 1,
        appearance="colour",
        uses_default_reid=False,
        segmenter=None,
        forwards_images=True,
    )
    l1_config = replace(config.l1, rescue="flow" if has_images else "off", segmenter="grabcut")
    return replace(config, detect=detect_config, l1=l1_config)


def _run_simulated_scene(
    config: PipelineConfig, last_role: str, has_images: bool, seconds: float = _SCENE_SECONDS
) -> None:
    query = f"people=12&seconds={seconds}&fps=10&width=320&pixels={has_images}"
    cameras = {str(view): CameraConfig(source=f"sim://1/{view}?{query}") for view in range(2)}
    events = SourceMultiplexer(cameras, SourceConfig(recorded=True)).poll_events(1000, 0)
    Pipeline([create_stage(role, config) for role in get_roles_through(last_role)]).process(events)
    if has_images:  # These kernels need a video frame, a model or an adaptive schedule, and the scene has none.
        image = np.zeros((64, 64, 3), np.uint8)
        downsample_by_four(get_read_only_view(image[..., 0]), 16, 16, 0, 255)
        shift_boxes_by_guided_flow(np.array([[8, 8, 32, 56]]), np.zeros((1, 2)), image, image, frame_width=None)
        detections = np.array([[8, 8, 32, 56, 0.9, 0]], np.float32)
        tracks = BoxTracker(BYTETRACKMASK).step(detections, NO_EMBEDDINGS, NO_MOTION, 0.0)
        BoxFitter().fit_boxes(tracks, image, frame_width=None)
        select_candidates(detections[:, :4], detections[:, 4:], class_ids=[0], min_score=0.0)
        compute_visibility(image, detections, np.arange(1), NO_INSTANCE_MAP, grid_shape=(1, 1))
        noise = np.random.default_rng(0).integers(0, 256, (2, *image.shape), np.uint8)
        for next_image in (np.roll(noise[0], 1, axis=1), noise[1]):  # a pan and a cut
            estimate_camera_motion(noise[0], next_image, detections, image.shape[1], SPARSE_FEATURES)
