import logging
import subprocess
import sys
import threading
from pathlib import Path

import numba
import pytest
from filelock import FileLock, Timeout

from tests.support.processes import make_environment
from trackbus.config.resolution import resolve_config
from trackbus.config.settings import Settings
from trackbus.runners import warmup
from trackcore import ModelError

CONFIG = resolve_config(Settings(detector="recorded"), has_images=False)


def run_python(code, **variables):
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=make_environment(**variables)
    )
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


def test_warm_up_with_a_filled_cache_takes_no_lock_and_logs_nothing():
    warmup.warm_up(CONFIG, ["identity"], has_images=False)
    code = f"""
import logging
from {__name__} import CONFIG, warmup
logging.getLogger("trackbus").setLevel(logging.INFO)
logging.basicConfig()
warmup.FileLock = None
warmup.warm_up(CONFIG, ["identity"], has_images=False)
warmup.create_warm_stages(CONFIG, has_images=False, is_lazy=False)
"""
    assert "compiling" not in run_python(code)


def test_warm_up_compiles_a_missing_kernel_under_the_lock(monkeypatch, tmp_path, caplog):
    lock_path = tmp_path / "compile.lock"
    kernel = numba.njit(lambda value: value + 1)
    results = []

    def run_scene(*_):
        results.append(kernel(1))
        with pytest.raises(Timeout):
            FileLock(lock_path).acquire(blocking=False)

    monkeypatch.setattr(warmup, "get_compile_lock_path", lambda: lock_path)
    monkeypatch.setattr(warmup, "_run_simulated_scene", run_scene)
    with caplog.at_level(logging.INFO, "trackbus"):
        warmup.warm_up(CONFIG, ["l1"], has_images=False)
    assert results == [2]
    assert "compiling" in caplog.text


def test_compile_lock_belongs_to_the_cache(tmp_path):
    code = "from trackbus.runners.warmup import get_compile_lock_path; print(get_compile_lock_path())"
    output = run_python(code, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_CACHE_LOCATOR_CLASSES="UserProvidedCacheLocator")
    assert Path(output.strip()).is_relative_to(tmp_path)


def test_create_warm_stages_loads_models_while_kernels_compile(monkeypatch, tmp_path):
    compiled = threading.Event()
    kernel = numba.njit(lambda value: value + 1)

    def run_scene(*_):
        kernel(1)
        compiled.set()

    monkeypatch.setattr(warmup, "get_compile_lock_path", lambda: tmp_path / "compile.lock")
    monkeypatch.setattr(warmup, "_run_simulated_scene", run_scene)
    monkeypatch.setattr(warmup, "create_stage", lambda role, config, is_lazy: compiled.wait(60) and role.upper())
    stages = warmup.create_warm_stages(CONFIG, has_images=False, is_lazy=True)
    assert stages == {role: role.upper() for role in CONFIG.roles}


def test_create_warm_stages_with_invalid_model_stops_compiling(monkeypatch, tmp_path):
    compiling = threading.Event()

    def run_scene(*_):
        for increment in range(200):
            numba.njit(lambda value, increment: value + increment)(1, increment)
            compiling.set()
        pytest.fail("the compilation was not interrupted")

    def create_stage(*_, **__):
        compiling.wait(60)
        raise ModelError("there is no such model")

    monkeypatch.setattr(warmup, "get_compile_lock_path", lambda: tmp_path / "compile.lock")
    monkeypatch.setattr(warmup, "_run_simulated_scene", run_scene)
    monkeypatch.setattr(warmup, "create_stage", create_stage)
    with pytest.raises(ModelError, match="no such model"):
        warmup.create_warm_stages(CONFIG, has_images=False, is_lazy=True)
