"""Lazy loading, the ONNX cache and progress lines."""

import json
import logging
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.processes import wait_until
from trackcore import ModelError
from trackcore.masks.segmentation import GrabCutSegmenter
from trackcore.models import onnx_cache, progress, segmenter_loading
from trackcore.models.registry import load_segmenter

IMAGE = np.zeros((64, 64, 3), np.uint8)
BOX = (10.0, 10.0, 30.0, 50.0)


@pytest.fixture
def sam_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(segmenter_loading, "has_cuda", lambda: False)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "sam2"}))
    save_file({"weight": np.zeros(100, np.float32)}, tmp_path / "model.safetensors")
    return tmp_path


@pytest.mark.parametrize(("is_lazy", "expected_initial_count"), [(True, 0), (False, 1)])
def test_load_segmenter_loads_once_and_late_only_if_lazy(sam_directory, monkeypatch, is_lazy, expected_initial_count):
    loaded_directories = []

    def create_sam(directory, model, is_sam2):
        loaded_directories.append(directory)
        return GrabCutSegmenter()

    monkeypatch.setattr(segmenter_loading, "HubSam", create_sam)
    segmenter = load_segmenter(str(sam_directory), is_lazy=is_lazy)
    assert len(loaded_directories) == expected_initial_count
    for _ in range(2):
        assert segmenter.encode_image(IMAGE, BOX).image is IMAGE
    assert loaded_directories == [sam_directory]


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("model.safetensors", None, "there is no file model.safetensors"),
        ("model.safetensors", b"truncated", "cannot load the model"),
        ("config.json", b"[", "cannot read config.json"),
        ("config.json", b'{"model_type": "detr"}', "its model_type is 'detr'"),
    ],
)
def test_lazy_segmenter_with_invalid_file_raises_before_first_image(sam_directory, file_name, content, message):
    (sam_directory / file_name).unlink()
    if content is not None:
        (sam_directory / file_name).write_bytes(content)
    with pytest.raises(ModelError, match=message):
        load_segmenter(str(sam_directory), is_lazy=True)


def test_failed_export_raises_child_error_and_caches_nothing(sam_directory, tmp_path_factory, monkeypatch):
    cache_directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(onnx_cache, "user_cache_path", lambda _: cache_directory)
    (sam_directory / "config.json").write_text("[")
    with pytest.raises(ModelError, match=r"^cannot load the model my-sam: "):
        onnx_cache.get_sam2_export(sam_directory, "my-sam")
    assert [path for path in cache_directory.iterdir() if path.suffix != ".lock"] == []


def test_log_progress_repeats_while_block_runs(monkeypatch, caplog):
    monkeypatch.setattr(progress, "FIRST_REPORT_SECONDS", 0.01)
    monkeypatch.setattr(progress, "REPORT_INTERVAL_SECONDS", 0.01)
    with caplog.at_level(logging.INFO, "trackbus"), progress.log_progress("loading a model"):
        wait_until(lambda: len(caplog.messages) >= 2)
    assert caplog.messages[1].startswith("loading a model (")


def test_load_segmenter_without_the_models_extra_names_both_remedies(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ModelError, match=r"segmenter facebook/sam2.*\[models\] extra.*'grabcut'"):
        load_segmenter("facebook/sam2.1-hiera-tiny")
