import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trackcore.models.candidate_selection import select_candidates

BOX = [10, 10, 50, 90]


@given(st.integers(0, 2**32 - 1), st.integers(1, 60))
def test_select_candidates_equals_opencv_suppression(seed, count):
    random = np.random.default_rng(seed)
    xywh_boxes = np.hstack([random.uniform(0, 12, (count, 2)), random.uniform(30, 40, (count, 2))])
    boxes = np.hstack([xywh_boxes[:, :2], xywh_boxes[:, :2] + xywh_boxes[:, 2:]])
    scores = random.random((count, 3), np.float32)
    best_scores = scores.max(axis=1)
    class_ids = scores.argmax(axis=1)
    rows = cv2.dnn.NMSBoxesBatched(xywh_boxes.tolist(), best_scores.tolist(), class_ids.tolist(), 0.6, 0.7)
    expected = np.column_stack([boxes, best_scores, class_ids])[np.array(rows, int)]
    assert select_candidates(boxes, scores, [0, 1, 2], min_score=0.6) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(("other_score", "expected_count"), [(0.5, 1), (0.7, 0)])
def test_select_candidates_drops_a_class_that_another_outscores_twofold(other_score, expected_count):
    assert len(select_candidates(np.array([BOX]), np.array([[other_score, 0.3]]), [1], 0.1)) == expected_count


def test_select_candidates_drops_a_nan_score():
    assert len(select_candidates(np.array([BOX]), np.array([[np.nan]]), [0], 0.1)) == 0


def test_select_candidates_with_a_class_beyond_the_scores_raises():
    with pytest.raises(ValueError, match=r"class_ids=\[2\]"):
        select_candidates(np.array([BOX]), np.array([[0.9, 0.1]]), [2], 0.1)
