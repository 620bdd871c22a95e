import numpy as np

from schemas.image import FrameImage
from tests.support.scenes import create_stages, make_detections_event, make_moving_box, run_stages


def test_l1_makes_crops_when_the_detector_interval_equals_the_selection_interval():
    image = FrameImage(np.random.default_rng(0).integers(0, 255, (240, 320, 3), np.uint8))
    events = []
    for index in range(24):  # At 12 frames/s, crops are selected on every fifth frame.
        header = {"time": index / 12, "fps": 12, "width": 320, "height": 240}
        events.append(make_detections_event(index + 1, [make_moving_box(0)], image=image, **header))
        if index > 0 and index % 5 != 2:
            events[-1].boxes = None
    tracks = run_stages(events, *create_stages("l1", rescue="off"))
    assert [crop.id for event in tracks for crop in event.observations.crops] == [1, 1, 1]
