"""The parts of the Kafka runner that need no broker."""

from collections import Counter, defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kafka import OffsetAndMetadata

from schemas.codec import decode
from schemas.events import DeadLetter, Frame
from schemas.snapshots import StreamProgress
from tests.support.kafka_events import make_moving_detections
from tests.support.scenes import create_stages
from trackbus.kafka.checkpoints import PartitionState, create_checkpoint, join_chunks
from trackbus.kafka.commit_metadata import CommitMetadata
from trackbus.kafka.records import encode_to_fit
from trackbus.kafka.sequencing import ProgressTable, create_sequence_headers, parse_sequence_header
from trackbus.runners.load_shedding import FrameRateLimiter


@given(st.lists(st.integers(1, 30), min_size=1).map(sorted), st.lists(st.integers(0, 100)))
def test_progress_table_accepts_each_record_once_and_in_order(frame_numbers, delivery_order):
    sender = StreamProgress("a", 1)
    headers = [parse_sequence_header(create_sequence_headers(sender, number)) for number in frame_numbers]
    deliveries = [headers[index % len(headers)] for index in delivery_order] + headers
    table = ProgressTable()
    assert [header for header in deliveries if table.receive_record(header) == "next"] == headers


@pytest.mark.parametrize("value", [None, b"", b"\xc1", b"\x94\xa1a\x01\x92\x00\x00\x92\xff\x00"])
def test_malformed_sequence_header_counts_as_none(value):
    assert parse_sequence_header([("trackbus-sequence", value)]) is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [("17", (17, None)), ("17 max_fps=2.500", (17, 2.5)), ("", (0, None)), ("reset by a tool", (0, None))],
)
def test_commit_metadata_is_parsed_or_defaults(text, expected):
    assert CommitMetadata.parse(OffsetAndMetadata(5, text, -1)) == expected


def test_checkpoint_chunks_rejoin_and_obsolete_ones_get_tombstones():
    (stage,) = create_stages("l1")
    stage.process(make_moving_detections(range(1, 4)))
    state = PartitionState(0, keys={"a"})
    chunked_records = create_checkpoint(stage, state, max_value_bytes=100).values
    whole_records = create_checkpoint(stage, state, max_value_bytes=10**6).values
    assert len(chunked_records) > 5
    assert max(map(len, chunked_records.values())) == 100
    assert dict(join_chunks(chunked_records)) == {key: value for key, value in whole_records.items() if value}
    assert whole_records.keys() == chunked_records.keys()


def test_dead_letter_is_truncated_to_the_record_limit():
    value = encode_to_fit(DeadLetter(camera="a", stage="l1", reason="test", original=bytes(1 << 20)), 900_000)
    assert len(value) <= 900_000
    assert len(decode(value).original) > 899_000


def test_frame_rate_limiter_keeps_evenly_spaced_frames_across_a_clock_step():
    times = [index / 32 for index in range(64)] + [index / 32 - 3600 for index in range(64)]
    frames = [
        Frame(camera="a", stream=1, frame_number=index, time=time, width=9, height=9, live=True)
        for index, time in enumerate(times)
    ]
    metric_values = defaultdict(Counter)
    dropped_indices = FrameRateLimiter().select_frames_to_drop(frames, lambda _: 8.0, metric_values)
    assert sorted(set(range(128)) - dropped_indices) == [*range(0, 64, 4), *range(68, 128, 4)]
    assert metric_values["a"]["skipped:stale"] == len(dropped_indices)
