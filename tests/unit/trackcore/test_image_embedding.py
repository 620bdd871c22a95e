"""embed_image against the pipeline's own embeddings."""

import numpy as np
import pytest

from consumers.conversion import decode_rows
from producers.simulation.source import Simulator
from schemas.events import Tracklets
from tests.support.onnx_models import write_mean_colour_model
from tests.support.scenes import create_stages, read_frames, run_stages, select_tracks
from trackcore import InvalidInputError
from trackcore.image_embedding import embed_image
from trackcore.vision.images import crop_image, pad_and_clip_box

SOURCE_URL = "sim://2/0?people=3&pillars=0&width=640&seconds=2"
BLACK_IMAGE = np.zeros((20, 20, 3), np.uint8)


def compute_cosine_similarity(first, second):
    first, second = first.astype(float), second.astype(float)
    return first @ second / (np.linalg.norm(first) * np.linalg.norm(second))


@pytest.fixture(scope="module")
def frames():
    return read_frames({"a": SOURCE_URL})


@pytest.mark.parametrize("model", ["colour", "onnx"])
def test_embed_image_equals_detect_stage_output(tmp_path, frames, model):
    appearance = write_mean_colour_model(tmp_path / "reid.onnx", "n") if model == "onnx" else model
    events = run_stages(frames[:5], *create_stages("detect", appearance=appearance))
    for frame, event in zip(frames[:5], events, strict=True):
        assert event.embeddings
        assert embed_image(frame.image, decode_rows(event.boxes), appearance).tobytes() == event.embeddings


def test_embed_image_of_crop_is_nearest_to_its_tracklet(frames):
    events = run_stages(frames, *create_stages("detect", "l1", "l2"))
    embedding_by_id = {
        tracklet.id: np.frombuffer(tracklet.embedding, np.int8)
        for event in events
        if isinstance(event, Tracklets)
        for tracklet in event.tracklets
        if tracklet.embedding
    }
    tracks = select_tracks(events)[20]
    image = np.asarray(frames[20].image)
    assert len(tracks.ids) > 1
    for track_id, box in zip(tracks.ids, tracks.boxes, strict=True):
        query = embed_image(crop_image(image, pad_and_clip_box(box, 0, 0, image)), appearance="colour")
        similarities = {key: compute_cosine_similarity(query, value) for key, value in embedding_by_id.items()}
        assert max(similarities, key=similarities.get) == track_id


@pytest.mark.parametrize("model", [1, 16, "n", pytest.param("timm/resnet18.a1_in1k", marks=pytest.mark.models)])
def test_learned_embedding_reidentifies_person(tmp_path, model):
    """`model` is a hub ID, or the batch dimension of an ONNX file."""
    appearance = model if "/" in str(model) else write_mean_colour_model(tmp_path / "reid.onnx", model)
    source = Simulator("a", "sim://2/0?people=3&pillars=0&width=1280&seconds=0.4")
    earlier, later = (
        embed_image(frame.image, source.get_ground_truth(frame.time)[1][:2], appearance)
        for frame in list(source.read_frames())[:6:5]
    )
    same_person_distance = 1 - compute_cosine_similarity(earlier[0], later[0])
    other_person_distance = 1 - compute_cosine_similarity(earlier[0], later[1])
    assert same_person_distance < 0.7 * other_person_distance


@pytest.mark.parametrize("boxes", [[], np.zeros((0, 4))])
def test_embed_image_without_boxes_returns_no_rows(boxes):
    assert embed_image(BLACK_IMAGE, boxes, "colour").shape == (0, 96)


@pytest.mark.parametrize("arguments", [{"appearance": "off"}, {"boxes": [[0, 0, 9, 9], [0, 0]]}])
def test_embed_image_rejects_invalid_argument(arguments):
    with pytest.raises(InvalidInputError, match=f"{next(iter(arguments))} must be"):
        embed_image(BLACK_IMAGE, **arguments)
