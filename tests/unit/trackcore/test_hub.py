"""Which states of the hub cache need a download."""

import json

import pytest

from trackcore import ModelError
from trackcore.models import registry
from trackcore.models.hub import download_model, import_optional

MODEL = "owner/model"
COMMIT = "0" * 40
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
SHARD_INDEX = "model.safetensors.index.json"
PREPROCESSOR = "preprocessor_config.json"
SINGLE_FILE_MODEL = ["config.json", PREPROCESSOR, "model.safetensors"]
SHARDED_MODEL = ["config.json", PREPROCESSOR, SHARD_INDEX, *SHARDS]


class FakeHub:
    """Replaces the client's two download functions."""

    def __init__(self, cache_directory, monkeypatch):
        repository = cache_directory / "models--owner--model"
        self.snapshot_directory = repository / "snapshots" / COMMIT
        self.snapshot_directory.mkdir(parents=True)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(COMMIT)
        self.remote_files = []
        self.request_count = 0
        client = import_optional("huggingface_hub")
        monkeypatch.setattr(import_optional("huggingface_hub.constants"), "HF_HUB_CACHE", str(cache_directory))
        monkeypatch.setattr(client, "hf_hub_download", self.download)
        monkeypatch.setattr(client, "snapshot_download", self.download)

    def write_files(self, names):
        for name in names:
            (self.snapshot_directory / name).write_text(json.dumps({"weight_map": dict(enumerate(SHARDS))}))

    def download(self, *arguments, **options):
        self.request_count += 1
        self.write_files(self.remote_files)
        return str(self.snapshot_directory)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    return FakeHub(tmp_path, monkeypatch)


@pytest.mark.parametrize("files", [SINGLE_FILE_MODEL, SHARDED_MODEL])
def test_download_model_with_complete_cache_makes_no_request(hub, files):
    hub.write_files(files)
    assert download_model(MODEL, [PREPROCESSOR]) == hub.snapshot_directory
    assert hub.request_count == 0
    cached_config = import_optional("huggingface_hub").try_to_load_from_cache(MODEL, "config.json")
    assert cached_config == str(hub.snapshot_directory / "config.json")  # the layout is the client's


@pytest.mark.parametrize(
    ("files", "missing_file"), [(files, name) for files in (SINGLE_FILE_MODEL, SHARDED_MODEL) for name in files]
)
def test_download_model_completes_partial_cache(hub, files, missing_file):
    hub.write_files(set(files) - {missing_file})
    hub.remote_files = files
    assert (download_model(MODEL, [PREPROCESSOR]) / missing_file).is_file()


def test_load_detector_without_a_cached_preprocessor_file_asks_the_hub_for_it(hub):
    hub.write_files(set(SINGLE_FILE_MODEL) - {PREPROCESSOR})
    with pytest.raises(ModelError, match=f"cannot download {PREPROCESSOR}"):
        registry.load_detector(MODEL, None, None, "auto")
    assert hub.request_count > 0


@pytest.mark.parametrize(
    "name", ["dets.csv", "best.pt", "weights", "private/model", "runs/train/best", "./missing", "/missing", "missing"]
)
@pytest.mark.parametrize("option", ["detector", "segmenter", "appearance"])
def test_local_path_is_never_sent_to_the_hub(hub, tmp_path, monkeypatch, name, option):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights").write_text("")
    (tmp_path / "private").mkdir()
    load_model = {
        "detector": lambda name: registry.load_detector(name, None, None, "auto"),
        "segmenter": registry.load_segmenter,
        "appearance": registry.load_embedding_extractor,
    }[option]
    with pytest.raises(ModelError, match="use --detections" if name == "dets.csv" else "cannot load"):
        load_model(name)
    assert hub.request_count == 0


def test_download_model_names_file_that_stays_missing(hub):
    hub.write_files(SHARDED_MODEL[:-1])
    with pytest.raises(ModelError, match=f"cannot download {SHARDS[1]} of the model {MODEL}"):
        download_model(MODEL)
