"""Which embeddings reach the tracklets: recorded ones, the default re-identification model's, or colour."""

import msgspec
import numpy as np
import pytest

from consumers.conversion import decode_embeddings, decode_rows
from producers.config import CameraConfig
from producers.sources.base import SourceError
from schemas.events import DeadLetter, Detections, Frame, Tracklets
from tests.support.scenes import create_stages, read_frames, run_stages, select_tracks, write_sequence
from trackcore import ModelError, embed_image
from trackcore.models import registry, stripe_features

SOURCE_URL = "sim://2/0?people=4&pillars=0&width=640&seconds=3&fps=10"


@pytest.fixture(scope="module")
def real_frames():
    """Simulated frames that pass for a camera's."""
    frames = [event for event in read_frames({"a": SOURCE_URL}) if isinstance(event, Frame)]
    return [msgspec.structs.replace(frame, is_simulated=False) for frame in frames]


@pytest.fixture
def requested_models(monkeypatch):
    """Makes the default model's download fail, and lists the attempts."""
    models = []

    def fail_download(model):
        models.append(model)
        raise ModelError("the hub is unreachable")

    monkeypatch.setattr(stripe_features, "download_model", fail_download)
    return models


def run_to_tracklets(frames, **settings):
    return run_stages(frames, *create_stages("detect", "l1", "l2", **settings))


def get_embedding_models(events):
    return {event.embedding_model for event in events if isinstance(event, Tracklets)}


@pytest.mark.models
def test_default_appearance_changes_the_tracklets_embeddings_and_no_track(real_frames):
    default_events = run_to_tracklets(real_frames)
    colour_events = run_to_tracklets(real_frames, appearance="colour")
    assert select_tracks(default_events) == select_tracks(colour_events)
    assert get_embedding_models(default_events) == {"resnet18-stripes"}
    assert get_embedding_models(colour_events) == {"colour"}
    embeddings = {
        tracklet.id: np.frombuffer(tracklet.embedding, np.int8).astype(float)
        for event in default_events
        if isinstance(event, Tracklets)
        for tracklet in event.tracklets
        if any(tracklet.embedding)
    }
    tracks = select_tracks(default_events)[10]
    assert len(tracks.ids) > 1
    for track_id, query in zip(tracks.ids, embed_image(real_frames[10].image, tracks.boxes), strict=True):
        assert max(embeddings, key=lambda key: query @ embeddings[key] / np.linalg.norm(embeddings[key])) == track_id


@pytest.mark.models
def test_reid_embeddings_follow_capture_time_across_a_restore_and_equal_embed_image(real_frames):
    (first_stage,) = create_stages("detect")
    (second_stage,) = create_stages("detect")
    events = first_stage.process(real_frames[:5])
    second_stage.store.restore("a", first_stage.store.snapshot("a"))
    events += second_stage.process(real_frames[5:10])
    assert [index for index, event in enumerate(events) if event.reid.embeddings] == [0, 3, 6, 9]
    assert events[6].reid.embeddings == embed_image(real_frames[6].image, decode_rows(events[6].boxes)).tobytes()


def test_default_model_is_not_loaded_for_a_simulated_source(requested_models):
    assert get_embedding_models(run_to_tracklets(read_frames({"a": SOURCE_URL}))) == {"colour"}
    assert not requested_models


@pytest.mark.parametrize("settings", [{"appearance": "colour"}, {"appearance": "off"}, {"identity": False}])
def test_default_model_is_not_loaded_if_the_settings_need_none(real_frames, requested_models, settings):
    assert select_tracks(run_to_tracklets(real_frames, **settings)) and not requested_models


def test_default_appearance_without_the_hub_warns_once_and_uses_colour(real_frames, requested_models, caplog):
    assert get_embedding_models(run_to_tracklets(real_frames)) == {"colour"}
    assert len(requested_models) == 1 and "the hub is unreachable" in caplog.text


def test_default_appearance_without_the_models_extra_uses_colour(requested_models, monkeypatch):
    monkeypatch.setattr(registry.importlib.util, "find_spec", lambda name: None)
    assert registry.load_embedding_extractor("auto").name == "colour" and not requested_models


@pytest.fixture
def sequence(tmp_path):
    """Its det.txt is shuffled and has faint rows. Each row's embedding encodes the angle `left` / 1000."""
    directory = write_sequence(tmp_path / "a", SOURCE_URL)
    table = np.random.default_rng(0).permutation(np.loadtxt(directory / "det/det.txt", delimiter=","))
    table[::7, 6] = 0.05
    np.savetxt(directory / "det/det.txt", table, "%g", ",")
    angles = table[:, 2] / 1000
    np.save(directory / "det/embeddings.npy", 5 * np.column_stack([np.cos(angles), np.sin(angles)]))
    return directory


def test_recorded_embeddings_stay_with_their_rows_through_sorting_filtering_and_ignore_regions(sequence):
    frames = read_frames({"a": CameraConfig(source=str(sequence), ignore=[[0, 0, 0.4, 1]])})
    events = [event for event in run_stages(frames, *create_stages("detect")) if isinstance(event, Detections)]
    assert 0 < sum(len(event.boxes) for event in events) < sum(len(frame.recorded) for frame in frames[:-1])
    for event in (event for event in events if event.boxes):
        boxes = decode_rows(event.boxes)
        x, y = decode_embeddings(event.embeddings, len(boxes)).T.astype(float)
        assert np.arctan2(y, x) == pytest.approx(boxes[:, 0] / 1000, abs=0.01)
    assert get_embedding_models(run_to_tracklets(frames)) == {"recorded"}
    assert get_embedding_models(run_to_tracklets(frames, appearance="off")) == {""}


@pytest.mark.parametrize(
    ("array", "reason"),
    [
        (np.zeros((3, 8)), "has 3 rows, but det.txt has"),
        (np.zeros(8), "must have the shape"),
        (np.zeros((3, 5000)), "length from 1 to 4096"),
        (np.array([["a"]]), "real numbers"),
        (np.array([[None]]), "not a .npy file of numbers"),
    ],
)
def test_recorded_embeddings_with_a_wrong_array_name_the_cause(sequence, array, reason):
    np.save(sequence / "det/embeddings.npy", array)
    with pytest.raises(SourceError, match=reason):
        read_frames({"a": sequence})


@pytest.mark.parametrize("content", [b"", b"1,2,3\n", b"\x93NUMPY\x01\x00\x04\x00{{{{"])
def test_recorded_embeddings_in_another_format_name_the_file(sequence, content):
    (sequence / "det/embeddings.npy").write_bytes(content)
    with pytest.raises(SourceError, match=r"embeddings\.npy is not a \.npy file"):
        read_frames({"a": sequence})


def test_frame_with_truncated_recorded_embeddings_is_a_dead_letter(sequence):
    frame = read_frames({"a": sequence})[0]
    frame.recorded_embeddings = frame.recorded_embeddings[:-1]
    (event,) = run_stages([frame], *create_stages("detect"))
    assert isinstance(event, DeadLetter) and "recorded_embeddings has" in event.reason
