from collections import defaultdict, deque

from hypothesis import given
from hypothesis import strategies as st

from trackbus.kafka.interleaving import PartitionInterleaver


class FakeConsumer:
    """Like kafka-python's, it drains one partition of a fetch before the next. A record is its offset."""

    def __init__(self, fetches):
        self.positions = defaultdict(int)
        self.poll_count = 0
        self._fetches = deque(
            deque(partition for partition, count in enumerate(counts) for _ in range(count)) for counts in fetches
        )

    def poll_records(self, timeout_seconds, max_records):
        self.poll_count += 1
        records = defaultdict(list)
        fetch = self._fetches[0] if self._fetches else ()
        for _ in range(min(max_records, len(fetch))):
            partition = fetch.popleft()
            records[partition].append(self.positions[partition])
            self.positions[partition] += 1
        if self._fetches and not fetch:
            self._fetches.popleft()
        return records


@given(st.lists(st.lists(st.integers(0, 20), min_size=1, max_size=4), max_size=5), st.integers(1, 30))
def test_each_record_is_returned_once_in_offset_order(fetches, max_records):
    consumer = FakeConsumer(fetches)
    interleaver = PartitionInterleaver(consumer.poll_records)
    offsets = defaultdict(list)
    record_count = sum(map(sum, fetches))
    call_count = record_count + len(fetches)
    for _ in range(call_count):
        batch = interleaver.poll_records(0, max_records)
        assert sum(map(len, batch.values())) <= max_records
        for partition, records in batch.items():
            offsets[partition] += records
        expected = {key for key, position in consumer.positions.items() if position > len(offsets[key])}
        assert interleaver.get_buffered_partitions() == expected
    assert sum(map(len, offsets.values())) == record_count
    assert offsets == {partition: list(range(count)) for partition, count in consumer.positions.items()}
    assert consumer.poll_count == call_count


def test_batch_takes_from_each_partition_in_proportion_to_its_backlog():
    interleaver = PartitionInterleaver(FakeConsumer([[40, 20, 20]]).poll_records)
    for _ in range(10):
        batch = interleaver.poll_records(0, 8)
        assert {partition: len(records) for partition, records in batch.items()} == {0: 4, 1: 2, 2: 2}
    assert not interleaver.has_backlog


def test_buffer_holds_at_most_one_fetch_and_one_batch():
    consumer = FakeConsumer([[50, 50]] * 20)
    interleaver = PartitionInterleaver(consumer.poll_records)
    returned_count = 0
    for _ in range(100):
        returned_count += sum(map(len, interleaver.poll_records(0, 10).values()))
        assert sum(consumer.positions.values()) - returned_count <= 110
