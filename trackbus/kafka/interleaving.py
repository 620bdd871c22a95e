"""Reading a backlog across its partitions.

The consumer returns all fetched records of one partition before those of the next. A batch would then hold one camera,
whose frames decode one after another on one core.
"""

from collections import defaultdict, deque
from collections.abc import Callable

from kafka import TopicPartition
from kafka.consumer.fetcher import ConsumerRecord

type RecordsByPartition = dict[TopicPartition, list[ConsumerRecord]]

_MAX_REFILL_RECORDS = 20_000  # The consumer's `fetch_max_bytes` bounds their size.


class PartitionInterleaver:
    """Buffers whole fetches, and returns from each partition in proportion to its share of them, in offset order."""

    def __init__(self, poll_records: Callable[[float, int], RecordsByPartition]) -> None:
        """`poll_records` takes a timeout in seconds and a maximum number of records."""
        self._poll_records = poll_records
        self._buffer: deque[tuple[TopicPartition, ConsumerRecord]] = deque()

    @property
    def has_backlog(self) -> bool:
        return bool(self._buffer)

    def get_buffered_partitions(self) -> set[TopicPartition]:
        """The consumer's position in these is past records that have not been returned."""
        return {partition for partition, _ in self._buffer}

    def clear(self) -> None:
        self._buffer.clear()

    def poll_records(self, timeout_seconds: float, max_records: int) -> RecordsByPartition:
        # Even with a full buffer, only a poll lets the consumer take part in a rebalance.
        refill_count = _MAX_REFILL_RECORDS if len(self._buffer) < max_records else 1
        fetched = self._poll_records(0 if self._buffer else timeout_seconds, refill_count)
        if not self._buffer and sum(map(len, fetched.values())) <= max_records:
            return fetched
        ranked = [
            ((index + 0.5) / len(records), partition, record)
            for partition, records in fetched.items()
            for index, record in enumerate(records)
        ]
        ranked.sort(key=lambda item: item[0])
        self._buffer += [(partition, record) for _, partition, record in ranked]
        selected = defaultdict(list)
        for _ in range(min(max_records, len(self._buffer))):
            partition, record = self._buffer.popleft()
            selected[partition].append(record)
        return selected
