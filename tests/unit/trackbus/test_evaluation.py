"""Ground truth as annotation tools write it."""

import pytest

from trackbus.evaluation import score_sequences
from trackcore.errors import TrackbusError

PERSON_ROWS = [f"{number},1,{10 * number},20,30,80" for number in range(1, 6)]
OTHER_ROWS = [f"{number},2,300,200,90,40" for number in range(1, 6)]


def compute_hota(directory, truth_rows, labels=None):
    (directory / "s/gt").mkdir(parents=True)
    (directory / "s/seqinfo.ini").write_text("frameRate=5\nseqLength=5\nimWidth=640\nimHeight=480\n")
    (directory / "s/gt/gt.txt").write_text("\n".join(truth_rows))
    if labels:
        (directory / "s/gt/labels.txt").write_text(labels)
    (directory / "s.txt").write_text("\n".join(PERSON_ROWS))
    return score_sequences([directory / "s"], directory)["all"]["HOTA"]


def add_columns(rows, text):
    return [f"{row},{text}" for row in rows]


@pytest.mark.parametrize(
    ("rows", "labels"),
    [
        (add_columns(PERSON_ROWS, "1,2,1") + add_columns(OTHER_ROWS, "1,1,1"), "truck\nPerson\n"),
        (add_columns(PERSON_ROWS, "1,15,1") + add_columns(OTHER_ROWS, "1,2,1"), "a\n" * 14 + "pedestrian"),
        (add_columns(PERSON_ROWS, "1,2,1"), "cat\ndog\n"),
        (add_columns(PERSON_ROWS, "1") + add_columns(OTHER_ROWS, "0"), None),
        (add_columns(PERSON_ROWS, "0.8,-1,-1,-1"), None),
        (["frame,id,x1,y1,x2,y2"] + [f"{n},1,{10 * n},20,{10 * n + 30},100" for n in range(1, 6)], None),
    ],
)
def test_perfect_tracks_score_100(tmp_path, rows, labels):
    assert compute_hota(tmp_path, rows, labels) == 100


@pytest.mark.parametrize(
    ("rows", "labels", "cause"),
    [
        (add_columns(PERSON_ROWS, "1,1,1") + add_columns(OTHER_ROWS[:1], "1,,1"), None, "line 6"),
        (add_columns(OTHER_ROWS[:1], ",3,1") + add_columns(PERSON_ROWS, "1,1,1"), None, "line 1"),
        (OTHER_ROWS[:1] + add_columns(PERSON_ROWS, "1,1,1"), None, "line 1"),
        (['1,1,"1,010",20,30,80,1,1,1'], None, "line 1"),
        (add_columns(PERSON_ROWS, "1,nan,1"), None, "NaN"),
        (add_columns(PERSON_ROWS, "1,2,1"), None, "no row of class 1"),
        (add_columns(PERSON_ROWS, "0,1,1"), None, "column 7 is 0"),
        (add_columns(PERSON_ROWS, "1,3,1"), "car\nperson", "has class 3"),
        (add_columns(PERSON_ROWS, "1,2,1") + add_columns(OTHER_ROWS, "1,1,1"), "cat\ndog", "no class is a person"),
    ],
)
def test_ambiguous_truth_is_refused_with_its_cause(tmp_path, rows, labels, cause):
    with pytest.raises(TrackbusError, match=cause):
        compute_hota(tmp_path, rows, labels)
