import hashlib
import logging
import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings
from platformdirs import user_cache_path

ROOT = Path(__file__).parents[1]


def compute_kernel_digest():
    """numba invalidates its cache only when a kernel's own file changes, so the cache is keyed by all kernel files."""
    sources = [path.read_bytes() for path in sorted(ROOT.glob("trackcore/**/*.py"))]
    return hashlib.sha256(b"".join(source for source in sources if b"kernel" in source)).hexdigest()[:12]


logging.getLogger("kafka").setLevel(logging.CRITICAL)
os.environ.setdefault("NUMBA_CACHE_DIR", str(user_cache_path("trackbus") / f"numba-{compute_kernel_digest()}"))
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # torch's idle threads would spin on the other worker's core
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def skip_if_missing(reason):
    """Skips the test if there is a `reason`. In CI, which must have every dependency, fails it instead."""
    if reason and os.environ.get("CI"):
        pytest.fail(reason)
    elif reason:
        pytest.skip(reason)


def find_program(name):
    """Returns the path of the executable `name`, or skips the test."""
    path = shutil.which(name)
    if path is None:
        skip_if_missing(f"{name} is not on PATH")
    return path


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One Kafka broker for the whole session."""
    from tests.support.kafka_server import KafkaServer, get_skip_reason

    skip_if_missing(get_skip_reason())
    with KafkaServer(tmp_path_factory.mktemp("kafka")) as kafka_server:
        yield kafka_server


@pytest.fixture
def deploy(request, tmp_path):
    """A function from settings to a Deployment, on TRACKBUS_TEST_BOOTSTRAP or else on the shared broker."""
    from tests.support.deployment import Deployment

    address = os.environ.get("TRACKBUS_TEST_BOOTSTRAP") or request.getfixturevalue("server").address
    with ExitStack() as stack:
        yield lambda **overrides: stack.enter_context(Deployment(address, tmp_path, **overrides))
