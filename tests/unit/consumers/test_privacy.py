"""No stage publishes a box that is centred in a privacy region."""

import numpy as np
import pytest

from producers.config import CameraConfig
from schemas.events import Detections, Frame, Tracks
from schemas.snapshots import Snapshot, decode_snapshot, encode_snapshot
from tests.support.onnx_models import write_yolo_model
from tests.support.scenes import create_stages, read_frames, run_stages, write_sequence

STRIP = [0.46, 0, 0.48, 1]  # narrow, so that people cross it and L2 would interpolate through it


def get_centres(events):
    """Horizontal, in fractions of the frame."""
    centres = []
    for event in events:
        if isinstance(event, Tracks):
            boxes = np.reshape(event.boxes, (-1, 4))
        elif isinstance(event, Frame | Detections):
            data = event.recorded if isinstance(event, Frame) else event.boxes
            boxes = np.frombuffer(data or b"", "<f4").reshape(-1, 6)
        else:
            continue
        centres += ((boxes[:, 0] + boxes[:, 2]) / 2 / event.width).tolist()
    return np.array(centres)


def assert_only_the_strip_is_empty(events, strip=STRIP):
    centres = get_centres(events)
    assert not ((centres > strip[0]) & (centres < strip[2])).any()
    assert (centres < strip[0]).sum() > 100 and (centres > strip[2]).sum() > 100


@pytest.mark.parametrize("l2_mode", ["link", "window", "off"])
def test_stages_publish_no_box_inside_a_privacy_region(l2_mode):
    events = read_frames({"a": CameraConfig(source="sim://1/0?seconds=8&people=40&pixels=0", privacy=[STRIP])})
    assert_only_the_strip_is_empty(events)
    for stage in create_stages("detect", "l1", "l2", l2=l2_mode, detect_every=3, rescue="off"):
        events = run_stages(events, stage)
        assert_only_the_strip_is_empty(events)


def test_restored_l2_keeps_the_region_for_its_pending_frames():
    strip = [0.45, 0, 0.5, 1]  # an interpolated box of the last second lies in this one
    frames = read_frames({"a": CameraConfig(source="sim://1/0?seconds=8&people=40&pixels=0", privacy=[strip])})
    *tracks, end_of_stream = run_stages(frames, *create_stages("detect", "l1"))
    stage, restored_stage = create_stages("l2", "l2")
    stage.process(tracks)
    restored_stage.store.restore("a", decode_snapshot(encode_snapshot(stage.store.snapshot("a")), Snapshot))
    assert_only_the_strip_is_empty(restored_stage.process([end_of_stream]), strip)


def test_detect_drops_a_models_box_inside_a_privacy_region(tmp_path):
    detector = write_yolo_model(tmp_path / "d.onnx", "yolov8")
    for region, box_count in (([0.4, 0, 0.6, 1], 0), ([0, 0, 0.1, 1], 1)):
        frames = read_frames({"a": CameraConfig(source="sim://1/0?seconds=0.04&width=320", privacy=[region])})
        assert len(get_centres(run_stages(frames, *create_stages("detect", detector=detector)))) == box_count


def test_producer_drops_the_embeddings_of_private_detections(tmp_path):
    sequence = write_sequence(tmp_path, "sim://1/0?seconds=0.04")
    (sequence / "det/det.txt").write_text("1,-1,441,9,20,50,0.9\n1,-1,100,9,20,50,0.8\n")
    np.save(sequence / "det/embeddings.npy", np.eye(2))
    frame = read_frames({"a": CameraConfig(source=str(sequence), privacy=[STRIP])})[0]
    assert np.frombuffer(frame.recorded_embeddings, "<f2").tolist() == [0, 1]
