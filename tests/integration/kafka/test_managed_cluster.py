"""A broker whose policy limits record size and segment times."""

import subprocess

import cv2
import numpy as np
import pytest

from tests.conftest import find_program, skip_if_missing
from tests.support.deployment import Deployment
from tests.support.kafka_server import VERSION, KafkaServer, download_jars, get_skip_reason
from tests.support.processes import ROOT

pytestmark = pytest.mark.kafka


@pytest.fixture
def managed_server(tmp_path):
    skip_if_missing(get_skip_reason())
    source_path = ROOT / "tests/support/ManagedClusterPolicy.java"
    subprocess.run(
        [find_program("javac"), "-cp", f"{download_jars(VERSION)}/*", "-d", tmp_path, source_path], check=True
    )
    properties = {f"{name}.policy.class.name": source_path.stem for name in ("create.topic", "alter.config")}
    with KafkaServer(tmp_path, properties=properties) as server:
        yield server


def test_producer_works_within_limits_of_managed_cluster(managed_server, tmp_path):
    image_directory = tmp_path / "noise"
    image_directory.mkdir()
    noise = np.random.default_rng(0).integers(0, 256, (1080, 1920, 3), np.uint8)
    cv2.imwrite(str(image_directory / "1.png"), noise)
    assert len(cv2.imencode(".jpg", noise, [cv2.IMWRITE_JPEG_QUALITY, 100])[1]) > 2_097_164

    with Deployment(managed_server.address, tmp_path, create_topics=False, jpeg_quality=100) as deployment:
        del deployment.settings["detector"]
        result = deployment.run_command("produce", image_directory, "--no-wait")
        assert result.returncode == 0, result.stderr
        assert "beyond their retention" in result.stderr
        assert deployment.get_topic_config("frames", "retention.ms") == "600000"
        assert deployment.get_topic_config("frames", "segment.ms") == "14400000"
        assert deployment.get_topic_config("state.l1.4", "max.compaction.lag.ms") == "21600000"
        (frame,) = deployment.start_reader("frames").wait_for_events(1, "frame")
        assert cv2.imdecode(np.frombuffer(frame["picture"], np.uint8), cv2.IMREAD_COLOR).shape == noise.shape

        result = deployment.run_command("purge", "--yes")
        assert result.returncode == 1
        assert "stay on the broker's disk" in result.stderr
