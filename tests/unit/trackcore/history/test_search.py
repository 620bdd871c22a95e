import io
import time
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from schemas.image import FrameImage
from tests.support.history import CONFIG, draw_person, make_appearance_events, make_merge, make_report, write_history
from trackcore import History, InvalidInputError
from trackcore.history import photo, search
from trackcore.history.photo import load_person_crop
from trackcore.history.search_metric import SearchMetric

PERSON = draw_person(3)


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    events = [*make_appearance_events(range(1, 21)), make_merge(9, 20, 19)]
    return History(write_history(tmp_path_factory.mktemp("history") / "history.db", events))


@pytest.mark.parametrize("shortlist_length", [100, 3])
def test_search_finds_each_person_first(history, monkeypatch, shortlist_length):
    monkeypatch.setattr(search, "_SHORTLIST_LENGTH", shortlist_length)
    assert [history.search(draw_person(global_id))[0].global_id for global_id in range(1, 21)] == [*range(1, 20), 19]


@pytest.mark.parametrize("person_count", [1, 2])
def test_search_among_few_people_scores_the_right_one_above_a_stranger(tmp_path, person_count):
    history = History(write_history(tmp_path / "history.db", make_appearance_events([3, 4][:person_count])))
    match = history.search(PERSON)[0]
    assert match.global_id == 3
    assert match.score > 2 + history.search(draw_person(9))[0].score


def test_search_for_a_mirror_image_gives_the_same_scores(history):
    image = np.hstack([draw_person(3), draw_person(4)[:, :20]])
    assert history.search(image) == history.search(image[:, ::-1])


def test_search_metric_ignores_what_differs_between_one_persons_cameras():
    """The first value depends on the camera, and the second, which varies less, on the person."""
    door = np.array([[0.4, 0.1, 0.9], [0.4, -0.1, 0.9]], np.float32)
    till = door * np.float32([-1, 1, 1])
    metric = SearchMetric(np.vstack([door, till] * 10), ["first", "second"] * 20)
    gallery = np.stack([till[0], door[1]])
    assert np.argmax(gallery @ door[0]) == 1
    assert np.argmax(metric.score_means(door[0], gallery, weights=np.ones(2))) == 0


def test_search_gives_segments_and_crops_of_distinct_people(history):
    matches = history.search(PERSON, limit=3)
    assert len({match.global_id for match in matches}) == 3
    assert matches[0].score > matches[1].score >= matches[2].score
    assert [(row["camera"], row["start_time"]) for row in matches[0].segments] == [("door", 0), ("till", 3)]
    assert len(matches[0].crops) == 6
    assert set(matches[0].crops) == {FrameImage(draw_person(3, seed)).jpeg() for seed in range(1, 7)}


@pytest.mark.parametrize("filters", [{"camera": "gate"}, {"site": "other"}, {"start_time": 100}])
def test_search_with_filter_considers_only_those_people(tmp_path, filters):
    others = make_appearance_events([4, 5], ["gate"], start_time=100, site="other")
    history = History(write_history(tmp_path / "history.db", [*make_appearance_events([1, 2, 3]), *others]))
    assert {match.global_id for match in history.search(PERSON, **filters)} == {4, 5}


def test_search_ignores_what_a_stopped_writer_left_past_its_retention(tmp_path):
    start_time = time.time() - 700
    events = make_appearance_events([3], start_time=start_time, live=True)
    config = replace(CONFIG, keeps_appearance_on_close=True)
    history = History(write_history(tmp_path / "history.db", events, config, clock=lambda: start_time))
    with pytest.raises(InvalidInputError, match="no embeddings"):
        history.search(PERSON)


@pytest.mark.parametrize("model", ["recorded", "osnet.onnx"])
def test_search_without_the_embedding_model_names_it(tmp_path, model):
    history = History(write_history(tmp_path / "history.db", [make_report(0, 1, b"\1\2", embedding_model=model)]))
    with pytest.raises(InvalidInputError, match=model):
        history.search(PERSON)


def encode_image(image, image_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def test_load_person_crop_applies_exif_orientation():
    exif = Image.Exif()
    exif[0x0112] = 6  # rotate clockwise to display
    assert np.array_equal(load_person_crop(encode_image(Image.fromarray(np.rot90(PERSON)), exif=exif)), PERSON)


def test_load_person_crop_with_alpha_keeps_the_opaque_part():
    canvas = Image.new("RGBA", (900, 700), (255, 0, 0, 0))
    canvas.paste(Image.fromarray(PERSON), (300, 200))
    canvas.putpixel((300, 200), (255, 0, 0, 0))
    crop = load_person_crop(encode_image(canvas))
    assert np.array_equal(crop[1:], PERSON[1:])
    assert crop[0, 0].tolist() == [128, 128, 128]


@pytest.mark.parametrize(
    "data",
    [
        encode_image(Image.fromarray(np.full((100, 40), 90 << 8, np.uint16))),
        encode_image(Image.new("L", (40, 100), 90).convert("P"), "GIF"),
        encode_image(Image.new("RGB", (40, 100), (90, 90, 90)).convert("CMYK"), "JPEG"),
    ],
    ids=["16-bit", "palette", "cmyk"],
)
def test_load_person_crop_converts_other_modes_to_rgb(data):
    assert np.array_equal(load_person_crop(data), np.full((100, 40, 3), 90))


class FixedDetector:
    def __init__(self, rows):
        self._detections = np.array(rows, np.float32).reshape(-1, 6)

    def get_class_ids(self, names):
        return [0]

    def detect(self, images, class_ids):
        return [self._detections]


def test_load_person_crop_with_scene_takes_the_largest_confident_person_or_the_box(monkeypatch, caplog):
    scene = np.zeros((480, 640, 3), np.uint8)
    scene[200:300, 100:140] = PERSON
    rows = [[0, 0, 20, 50, 0.99, 0], [100, 200, 140, 300, 0.9, 0], [0, 0, 600, 400, 0.2, 0]]
    monkeypatch.setattr(photo, "_load_detector", lambda: FixedDetector(rows))
    monkeypatch.setattr(photo.log, "handlers", [caplog.handler])
    assert np.array_equal(load_person_crop(scene), PERSON)
    assert "2 people" in caplog.text
    monkeypatch.setattr(photo, "_load_detector", lambda: FixedDetector([]))
    assert np.array_equal(load_person_crop(scene, (100, 200, 140, 300)), PERSON)
    with pytest.raises(InvalidInputError, match="no person"):
        load_person_crop(scene)


@pytest.mark.parametrize(
    ("create_photo", "box", "message"),
    [
        (lambda: b"text", None, "not an image"),
        (lambda: encode_image(Image.fromarray(PERSON))[:3000], None, "damaged"),
        (lambda: encode_image(Image.new("1", (9000, 9000))), None, "70,000,000 pixels"),
        (lambda: bytes(photo.MAX_PHOTO_BYTES + 1), None, "64 MB"),
        (lambda: encode_image(Image.new("RGBA", (40, 100))), None, "transparent"),
        (lambda: encode_image(Image.new("RGB", (1, 1))), None, "1x1 pixels"),
        (lambda: "missing.jpg", None, "cannot read missing.jpg"),
        (lambda: PERSON, (50, 0, 90, 50), "box must be"),
        (lambda: PERSON, (1, 2, 3), "box must be"),
    ],
)
def test_load_person_crop_with_invalid_input_names_the_cause(create_photo, box, message):
    with pytest.raises(InvalidInputError, match=message):
        load_person_crop(create_photo(), box)
