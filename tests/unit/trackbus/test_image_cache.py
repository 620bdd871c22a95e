from collections import Counter, defaultdict
from types import SimpleNamespace

import pytest

from tests.support.scenes import create_stages, write_sequence
from tests.support.video_packets import assert_same_frames, decode_records, encode_records, read_packet_frames
from trackbus.kafka import image_cache
from trackbus.kafka.image_cache import DecodedImageCache

FRAME_COUNT = 10


@pytest.fixture
def detect_outputs(tmp_path):
    sequence = write_sequence(tmp_path / "a", "sim://3/0?fps=10&seconds=1&width=320", video=True)
    (detect,) = create_stages("detect")
    return detect.process(decode_records(encode_records(read_packet_frames({"a": sequence}, recorded=True))))


def receive_in_l1(cache, detect_outputs):
    """Returns l1's input, after its trip through a topic, and the number of cache hits."""
    inputs = decode_records(encode_records(detect_outputs))
    metric_values = defaultdict(Counter)
    cache.attach_images(inputs, metric_values)
    return inputs, metric_values["a"]["reused_images"]


def test_each_stored_image_is_attached_once(detect_outputs):
    cache = DecodedImageCache()
    cache.store_images(detect_outputs)
    inputs, hit_count = receive_in_l1(cache, detect_outputs)
    assert hit_count == sum(event.image.is_decoded for event in inputs) == FRAME_COUNT
    decoded_inputs, hit_count = receive_in_l1(cache, detect_outputs)
    assert hit_count == 0
    assert_same_frames(inputs, decoded_inputs)


def test_full_cache_keeps_the_oldest_images_and_the_others_decode(detect_outputs, monkeypatch):
    monkeypatch.setattr(image_cache, "MAX_PIXEL_COUNT", 4 * 320 * 180)
    cache = DecodedImageCache()
    for _ in range(2):  # as after an aborted transaction
        cache.store_images(detect_outputs)
    inputs, _ = receive_in_l1(cache, detect_outputs)
    assert [event.image.is_decoded for event in inputs] == [True] * 4 + [False] * 6
    assert_same_frames(inputs, detect_outputs)
    cache.store_images(detect_outputs)
    assert receive_in_l1(cache, detect_outputs)[1] == 4


def test_images_that_l1_never_reads_expire(detect_outputs, monkeypatch):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(image_cache, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    cache = DecodedImageCache()
    cache.store_images(detect_outputs)
    clock.seconds = image_cache.MAX_AGE_SECONDS + 1
    cache.attach_images([], {})
    assert receive_in_l1(cache, detect_outputs)[1] == 0
