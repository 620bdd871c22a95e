"""The neural embedding models, against the libraries that define them."""

import io
import json
import zipfile

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.numpy import load_file, save_file

from benchmarks import reid as reid_benchmark
from trackcore import ModelError, embed_image
from trackcore.models.hub import download_model
from trackcore.models.resnet_graph import INPUT_NAME, build_resnet_graph
from trackcore.models.runtimes import create_onnx_session
from trackcore.models.stripe_features import WEIGHTS_MODEL

IMAGE = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)


def compute_cosine(first, second):
    first = np.asarray(first, float)
    second = np.asarray(second, float)
    return first @ second / np.linalg.norm(first) / np.linalg.norm(second)


@pytest.fixture
def vit_directory(tmp_path):
    """A tiny classifier. Like google/vit-base-patch16-224, it has no pooler and is not normalised as ImageNet."""
    torch.manual_seed(0)
    config = transformers.ViTConfig(
        hidden_size=32, num_hidden_layers=1, num_attention_heads=2, image_size=32, patch_size=8, initializer_range=0.5
    )
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    preprocessor = {"image_mean": [0.9, 0.1, 0.5], "image_std": [0.5, 0.2, 0.9]}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return tmp_path


def test_hub_model_without_pooler_gives_its_class_token_under_its_own_normalisation(vit_directory):
    network = transformers.ViTForImageClassification.from_pretrained(vit_directory).vit
    pixels = torch.tensor((IMAGE / 255 - [0.9, 0.1, 0.5]) / [0.5, 0.2, 0.9]).float().permute(2, 0, 1)
    expected = network(pixels[None]).last_hidden_state[0, 0].detach()
    assert compute_cosine(embed_image(IMAGE, appearance=str(vit_directory)), expected) > 0.99


def test_hub_model_with_missing_weights_is_refused(vit_directory):
    path = vit_directory / "model.safetensors"
    save_file({name: value for name, value in load_file(path).items() if "cls_token" not in name}, path)
    with pytest.raises(ModelError, match=r"lacks 1 of its weights, such as .*cls_token"):
        embed_image(IMAGE, appearance=str(vit_directory))


@pytest.mark.models
def test_resnet_graph_equals_timm(tmp_path):
    weights_path = download_model(WEIGHTS_MODEL) / "model.safetensors"
    (tmp_path / "graph.onnx").write_bytes(build_resnet_graph(weights_path))
    batch = np.random.default_rng(0).normal(size=(2, 3, 128, 64)).astype(np.float32)
    layer1, layer2 = create_onnx_session(tmp_path / "graph.onnx").run(None, {INPUT_NAME: batch})
    network = timm.create_model("resnet18", checkpoint_path=weights_path).eval().requires_grad_(False)
    expected = network.forward_intermediates(torch.tensor(batch), indices=[1, 2], intermediates_only=True)
    np.testing.assert_allclose(layer1, torch.nn.functional.avg_pool2d(expected[0], 2), atol=1e-3)
    np.testing.assert_allclose(layer2, expected[1], atol=1e-3)


def test_resnet_graph_from_other_weights_names_the_missing_one(vit_directory):
    with pytest.raises(ModelError, match=r"lacks the weight 'conv1\.weight'"):
        build_resnet_graph(vit_directory / "model.safetensors")


@pytest.mark.models
def test_stripe_features_discount_a_box_in_front_and_skip_invalid_boxes():
    image = np.full((200, 200, 3), (200, 30, 30), np.uint8)
    person = [20, 20, 80, 170, 0.9]
    alone = embed_image(image, [person])[0]
    image[10:190, 50:110] = (30, 30, 200)
    unaware = embed_image(image, [person])[0]
    aware, _, outside, faint = embed_image(
        image, [person, [50, 10, 110, 190, 0.9], [300, 0, 350, 99, 1], [0, 0, 9, 9, 0.1]]
    )
    assert compute_cosine(alone, aware) > compute_cosine(alone, unaware)
    assert np.linalg.norm(aware.astype(float)) < 0.7 * np.linalg.norm(alone.astype(float))
    assert not outside.any() and not faint.any()


def test_reid_benchmark_scores_a_known_ranking():
    tracks = [reid_benchmark.Track(person, camera, []) for person, camera in ((1, "a"), (1, "b"), (2, "b"), (1, "c"))]
    similarities = np.array([[9, 1, 3, 2], [5, 9, 9, 4], [0, 0, 9, 0], [3, 1, 2, 9]])
    expected_map = 100 * np.mean([(1 / 2 + 2 / 3) / 2, 1, (1 + 2 / 3) / 2])
    assert reid_benchmark.score_retrieval(tracks, similarities) == pytest.approx(
        {"rank1": 200 / 3, "map": expected_map}, abs=0.01
    )


def test_reid_benchmark_on_distinct_colours_prints_perfect_scores(tmp_path, monkeypatch, capsys):
    with zipfile.ZipFile(tmp_path / "crops.zip", "w") as archive:
        for person, colour in enumerate([(200, 0, 0), (0, 200, 0), (0, 0, 200), (200, 200, 0)]):
            for index in range(4):
                content = io.BytesIO()
                Image.new("RGB", (16, 32), tuple(value + 5 * index for value in colour)).save(content, "JPEG")
                archive.writestr(f"crops/{person:04}_c{index % 2}s1_{index}.jpg", content.getvalue())
    monkeypatch.setattr("sys.argv", ["reid", str(tmp_path / "crops.zip"), "--appearance", "colour"])
    reid_benchmark.main()
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == {"rank1": 100, "map": 100}
