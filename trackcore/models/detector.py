"""What all detectors share: score calibration, non-maximum suppression, and a batch size that fits the memory."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from trackcore.arrays import Array
from trackcore.errors import ModelError
from trackcore.models.candidate_selection import select_candidates
from trackcore.models.class_names import describe_missing_class, find_class_ids
from trackcore.models.hub import OutOfMemoryError
from trackcore.scores import invert_min_score, shift_scores

type Size = tuple[int, int]  # width, height

BATCH_GROWTH_INTERVAL = 50  # successful batches after which a reduced batch size doubles
OVERLAPPED_CALL_COUNT = 3  # one call each in pre-processing, inference and post-processing
MAX_BILINEAR_RATIO = 2.2  # An image that is reduced by more is low-pass filtered, or it would alias.


class Detector(ABC):
    """The base of the detectors.

    Attributes:
        class_names: The model's class names by class ID.
        score_threshold: The model's own score of a confident detection. Scores are calibrated by the shift in log
            odds that turns it into CONFIDENT_SCORE.
        batch_size: The current batch size. It halves when memory runs out, and grows back later.
        max_concurrency: How many threads may usefully call `detect` at once.
    """

    max_concurrency = 1

    def __init__(self, class_names: dict[int, str], score_threshold: float, max_batch_size: int = 1) -> None:
        self.class_names = class_names
        self.score_threshold = score_threshold
        self._min_raw_score = invert_min_score(score_threshold)
        self.batch_size = max_batch_size
        self._max_batch_size = max_batch_size
        self._batches_since_resize = 0

    @property
    def has_variable_input_size(self) -> bool:
        """Whether the `short_side` of `get_input_size` and the `short_sides` of `detect` have any effect."""
        return False

    def get_input_size(self, width: int, height: int, short_side: int | None = None) -> Size:
        """Return the network's input size for an image of `width` by `height` pixels.

        `short_side` is the requested length of the input's short side; None is the detector's default.
        """
        return width, height

    @abstractmethod
    def predict_candidates(self, images: list[Array], input_size: Size) -> list[tuple[Array, Array]]:
        """Resize RGB images of any sizes to `input_size`, and run the network.

        Returns:
            For each image, (n, 4) boxes in its own pixels and (n, classes) scores.
        """

    def get_class_ids(self, names: list[str]) -> list[int]:
        """Resolve class names or numbers to class IDs; "all" is every class. Raises ModelError for an unknown one."""
        ids_by_name = {name: find_class_ids(self.class_names, name) for name in names}
        if unknown_names := [name for name, class_ids in ids_by_name.items() if not class_ids]:
            raise ModelError(f"the detector has {describe_missing_class(self.class_names, unknown_names)}")
        return sorted({class_id for class_ids in ids_by_name.values() for class_id in class_ids})

    def detect(
        self, images: list[Array], class_ids: list[list[int]], short_sides: Sequence[int | None] | None = None
    ) -> list[Array]:
        """For each RGB image, return (n, 6) float32 detections of its `class_ids`, by descending score.

        `short_sides` gives each image's `short_side` for `get_input_size`. Images with the same input size are batched.

        Raises:
            OutOfMemoryError: Even a single image does not fit in the GPU's memory.
        """
        input_sizes = [
            self.get_input_size(image.shape[1], image.shape[0], short_side)
            for image, short_side in zip(images, short_sides or [None] * len(images), strict=True)
        ]
        detections_by_index: dict[int, Array] = {}
        while pending := [index for index in range(len(images)) if index not in detections_by_index]:
            input_size = input_sizes[pending[0]]
            batch_indices = [index for index in pending if input_sizes[index] == input_size][: self.batch_size]
            try:
                candidates = self.predict_candidates([images[index] for index in batch_indices], input_size)
            except OutOfMemoryError:
                if self.batch_size == 1:  # and not len(batch_indices), since a batch may be padded
                    raise
                self._resize_batch(max(len(batch_indices) // 2, 1))
                continue
            self._batches_since_resize += 1
            if self._batches_since_resize >= BATCH_GROWTH_INTERVAL:
                self._resize_batch(min(2 * self.batch_size, self._max_batch_size))
            for index, (boxes, scores) in zip(batch_indices, candidates, strict=True):
                detections_by_index[index] = self._postprocess_detections(boxes, scores, class_ids[index])
        return [detections_by_index[index] for index in range(len(images))]

    def _resize_batch(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self._batches_since_resize = 0

    def _postprocess_detections(self, boxes: Array, scores: Array, class_ids: list[int]) -> Array:
        detections = select_candidates(boxes, scores, class_ids, self._min_raw_score)
        detections[:, 4] = shift_scores(detections[:, 4], self.score_threshold)
        return detections
