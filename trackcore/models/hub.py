"""Downloading a model's files, and importing the optional libraries that run it."""

import contextlib
import importlib
import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trackcore.errors import ModelError
from trackcore.models.progress import call_in_daemon_thread, log_progress

CONFIG_FILE = "config.json"
_WEIGHTS_FILE = "model.safetensors"
_SHARD_INDEX_FILE = "model.safetensors.index.json"
_DOWNLOAD_PATTERNS = ["*.json", "*.safetensors"]  # never pickled weights
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)  # PUBLISHER/NAME
_DEFAULT_PUBLISHERS = ("facebook/", "timm/")
_DETECTION_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".xlsx", ".parquet", ".npy", ".npz")
_WEIGHT_SUFFIXES = (
    ".onnx", ".ort", ".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".engine", ".trt", ".tflite", ".pb", ".h5",
    ".weights", ".torchscript", ".xml", ".pkl", ".tar", ".gz", ".zip", ".yaml", ".yml", ".cfg",
)  # fmt: skip
_FIRST_RESPONSE_TIMEOUT_SECONDS = 15
_TIMEOUT_VARIABLES = ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")
_MAX_REQUEST_TIMEOUT_SECONDS = 3600
_MAX_SUMMARY_LENGTH = 300


class OutOfMemoryError(ModelError):
    """The GPU cannot hold a model or a batch."""


class MissingExtraError(ModelError):
    """A package of the [models] extra is not installed."""


def _limit_hub_timeouts() -> None:
    """Replace a timeout variable that the hub client cannot use.

    Its import fails on text that is not an integer, and its connect fails on 0 and overflows above 24 days.
    """
    for variable in _TIMEOUT_VARIABLES:
        text = os.environ.get(variable)
        if text is not None and not (text.isdecimal() and 0 < float(text) <= _MAX_REQUEST_TIMEOUT_SECONDS):
            os.environ[variable] = str(_MAX_REQUEST_TIMEOUT_SECONDS)
            if constants := sys.modules.get("huggingface_hub.constants"):
                setattr(constants, variable, _MAX_REQUEST_TIMEOUT_SECONDS)


def import_optional(name: str) -> Any:
    """Import a module of the [models] extra. Raises MissingExtraError if it is not installed."""
    _limit_hub_timeouts()
    try:
        with contextlib.nullcontext() if name in sys.modules else log_progress(f"importing {name}"):
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"the package {error.name} is not installed: install trackbus with its [models] extra"
        ) from error


def summarize_error(error: BaseException) -> str:
    """Return the first non-empty line of a library's error message."""
    lines = (line.strip() for line in str(error).splitlines())
    return next(filter(None, lines), type(error).__name__)[:_MAX_SUMMARY_LENGTH]


def download_model(model: str, required_files: Sequence[str] = ()) -> Path:
    """Return the directory of a hub model, or `model` itself if it is a directory.

    The network is used only if the cache lacks the configuration, any of the weights, or one of `required_files`.

    Raises:
        ModelError: `model` is a file or a missing path, or the download fails or is incomplete.
    """
    if os.path.isdir(model):
        return Path(model)
    _reject_local_path(model)
    hub = import_optional("huggingface_hub")
    try:
        cached_directory = _find_cached_snapshot(model)
        if cached_directory and not _find_missing_files(cached_directory, required_files):
            return cached_directory
        hub.logging.set_verbosity_error()
        with log_progress(f"downloading {model}"):
            _wait_for_hub(hub, model)
            directory = Path(hub.snapshot_download(model, allow_patterns=_DOWNLOAD_PATTERNS))
        missing_files = _find_missing_files(directory, required_files)
    except TimeoutError as error:
        raise ModelError(
            f"cannot download the model {model}: the hub did not answer in {_FIRST_RESPONSE_TIMEOUT_SECONDS} s"
        ) from error
    except Exception as error:
        raise ModelError(f"cannot download the model {model}: {summarize_error(error.__cause__ or error)}") from error
    if missing_files:
        raise ModelError(
            f"cannot download {missing_files[0]} of the model {model}: it has no such file, or the hub is unreachable"
        )
    return directory


def _find_cached_snapshot(model: str) -> Path | None:
    """Follow the cache's documented layout: the client's own lookup imports its HTTP stack, which takes 0.2 s."""
    cache_directory = Path(import_optional("huggingface_hub.constants").HF_HUB_CACHE)
    repository = cache_directory / f"models--{model.replace('/', '--')}"
    reference = repository / "refs/main"
    return repository / "snapshots" / reference.read_text() if reference.is_file() else None


def _reject_local_path(model: str) -> None:
    """A file's name may be private, so whatever is or looks like a local path is never sent to the hub."""
    suffix = Path(model).suffix.lower()
    if suffix in _DETECTION_SUFFIXES:
        raise ModelError(f"{model} is not a model. To track the detections in a file, use --detections {model}")
    if suffix in _WEIGHT_SUFFIXES or os.path.lexists(model):
        problem = "this kind of file is not read here" if os.path.lexists(model) else "there is no such file"
        raise ModelError(
            f"cannot load the model {model}: {problem}. "
            "Give an .onnx export, a transformers model's directory or a hub ID"
        )
    if not _HUB_ID.fullmatch(model) or ("/" in model and _is_in_local_directory(model)):
        raise ModelError(f"cannot load the model {model}: there is no such directory, and it is not a hub ID")


def _is_in_local_directory(model: str) -> bool:
    """A directory that merely shares a publisher's name hides none of the default models."""
    return os.path.isdir(os.path.dirname(model)) and not model.startswith(_DEFAULT_PUBLISHERS)


def _find_missing_files(directory: Path, required_files: Sequence[str]) -> list[str]:
    """An interrupted download, or another program that needed fewer files, leaves a partial directory in the cache."""
    weight_files = [_WEIGHTS_FILE]
    shard_index = directory / _SHARD_INDEX_FILE
    if shard_index.is_file() and not (directory / _WEIGHTS_FILE).is_file():
        weight_files = sorted(set(json.loads(shard_index.read_bytes())["weight_map"].values()))
    return [name for name in (CONFIG_FILE, *required_files, *weight_files) if not (directory / name).is_file()]


def check_weights(directory: Path, model: str) -> None:
    """Raise ModelError if a weights file in `directory` is missing or truncated. Only the headers are read."""
    safetensors = import_optional("safetensors")
    try:
        if missing_files := _find_missing_files(directory, ()):
            raise FileNotFoundError(f"there is no file {missing_files[0]}")
        for path in directory.glob("*.safetensors"):
            safetensors.safe_open(path, framework="numpy")
    except Exception as error:
        raise ModelError(f"cannot load the model {model}: {summarize_error(error)}") from error


def _wait_for_hub(hub: Any, model: str) -> None:
    """Request one small file, and raise TimeoutError long before the client's own retries would end."""
    call_in_daemon_thread(lambda: hub.hf_hub_download(model, CONFIG_FILE)).result(_FIRST_RESPONSE_TIMEOUT_SECONDS)


def load_pretrained(class_name: str, directory: Path, model: str, **options: object) -> Any:
    """Call `transformers.<class_name>.from_pretrained` without its logging. `model` names it in a ModelError."""
    transformers = import_optional("transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        with log_progress(f"loading {model}"):
            return getattr(transformers, class_name).from_pretrained(directory, **options)
    except Exception as error:
        raise ModelError(f"cannot load the model {model}: {summarize_error(error)}") from error
