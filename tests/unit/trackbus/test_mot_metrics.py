"""The metrics equal those of TrackEval 1.3.0, which scored the same files with its MotChallenge2DBox data set."""

import math
import random

import pytest

from trackbus.evaluation import find_sequences, score_sequences, score_site
from trackcore.errors import TrackbusError

FRAME_COUNT = 120
METRIC_NAMES = ("HOTA", "MOTA", "MOTP", "IDF1", "IDSW", "FP", "FN")
TRACKEVAL_RESULTS = {
    "MOT17-a": (22.9, 21.61, 69.81, 29.18, 168, 316, 158),
    "MOT20-b": (24.02, 33.7, 71.02, 34.51, 179, 212, 152),
    "untracked": (0.0, 0.0, 0.0, 0.0, 0, 0, 819),
    "all": (20.04, 18.44, 70.42, 25.74, 347, 528, 1129),
}
TRACKEVAL_SITE_IDF1 = 20.52


def write_sequence(directory, name, truth_rows, prediction_rows):
    (directory / name / "gt").mkdir(parents=True)
    (directory / name / "seqinfo.ini").write_text(f"frameRate=5\nseqLength={FRAME_COUNT}\nimWidth=640\nimHeight=480\n")
    (directory / name / "gt/gt.txt").write_text("\n".join(truth_rows))
    (directory / f"{name}.txt").write_text("\n".join(prediction_rows))


def generate_rows(seed):
    """Overlapping objects of several classes, tracked with noise, misses, swaps, new IDs and empty frames."""
    get_random = random.Random(seed).random  # the only method whose sequence Python keeps stable
    class_ids = [1] * 8 + [2, 3, 6, 7, 8, 12]
    track_ids = list(range(len(class_ids)))
    truth_rows = []
    prediction_rows = []
    for frame_number in range(1, FRAME_COUNT + 1):
        if get_random() < 0.2:
            index = int(8 * get_random())
            track_ids[index : index + 2] = reversed(track_ids[index : index + 2])
        if get_random() < 0.1:
            track_ids[int(8 * get_random())] = 100 + frame_number
        for index, class_id in enumerate(class_ids):
            left = round(12 * index + 40 * math.sin(frame_number / 15 + index))
            if frame_number % 31:
                truth_rows.append(f"{frame_number},{index + 1},{left},50,40,100,{int(index != 3)},{class_id},1")
            if frame_number % 17 and get_random() < 0.85:
                box = f"{left + 24 * get_random() - 12:.3f},{40 + 20 * get_random():.3f},40,100"
                prediction_rows.append(f"{frame_number},{track_ids[index]},{box}")
    return truth_rows, prediction_rows


def test_score_sequences_with_every_kind_of_error_equals_trackeval(tmp_path):
    write_sequence(tmp_path, "MOT17-a", *generate_rows(seed=1))
    write_sequence(tmp_path, "MOT20-b", *generate_rows(seed=2))
    write_sequence(tmp_path, "untracked", generate_rows(seed=3)[0], [])
    expected_rows = {name: dict(zip(METRIC_NAMES, row, strict=True)) for name, row in TRACKEVAL_RESULTS.items()}
    assert score_sequences(find_sequences(tmp_path), tmp_path) == expected_rows


def test_score_site_equals_trackeval_on_the_concatenated_cameras(tmp_path):
    write_sequence(tmp_path, "east", *generate_rows(seed=1))
    write_sequence(tmp_path, "west", *generate_rows(seed=2))
    assert score_site(tmp_path, tmp_path) == {"as published": {"IDF1": TRACKEVAL_SITE_IDF1}}


@pytest.mark.parametrize(
    ("truth_rows", "prediction_rows", "cause"),
    [
        (["1,1,0,0,9,9"], ["0,1,0,0,9,9"], "s.txt has frame 0, but the sequence has frames 1 to 120"),
        (["121,1,0,0,9,9"], [], "gt.txt has frame 121"),
        (["1,1,0,0,9,9"], ["2,7,0,0,9,9", "2,7,50,0,9,9"], "s.txt has ID 7 more than once in frame 2"),
        (["1,1,0,0,9,9"] * 2, [], "gt.txt has ID 1 more than once in frame 1"),
    ],
)
def test_score_sequences_with_invalid_rows_names_the_cause(tmp_path, truth_rows, prediction_rows, cause):
    write_sequence(tmp_path, "s", truth_rows, prediction_rows)
    with pytest.raises(TrackbusError, match=cause):
        score_sequences([tmp_path / "s"], tmp_path)
