"""Topic settings and broker security."""

import sys
import time

import pytest

from tests.support.deployment import Deployment
from tests.support.kafka_server import PASSWORD, SUPERUSER
from tests.support.processes import wait_until

pytestmark = pytest.mark.kafka


SKEWED_CLOCK_SCRIPT = """
import os, time
true_time = time.time
time.time = lambda: true_time() + float(os.environ["CLOCK_OFFSET_SECONDS"])
from trackbus.cli.app import main
main()
"""


def test_existing_topics_get_the_settings_that_safety_needs(deploy):
    deployment = deploy(create_topics=False)
    layout = {"num_partitions": 4, "replication_factor": 1}
    existing_topics = {
        "tracklets": layout,  # as the broker creates it for an early consumer
        "frames": layout | {"configs": {"retention.ms": "604800000", "segment.ms": "604800000"}},
        "tracks": layout | {"configs": {"retention.ms": "2592000000"}},
        "state.l1.4": layout,
    }
    deployment.admin.create_topics(
        {deployment.prefix + name: topic for name, topic in existing_topics.items()}, wait_for_metadata=True
    )
    assert deployment.run_command("produce", "sim://1/0?seconds=1&pixels=0", "--no-wait").returncode == 0

    for name in ("frames", "detections", "tracks.l1", "tracklets", "dead-letters"):
        assert deployment.get_topic_config(name, "retention.ms") == "600000"
        assert deployment.get_topic_config(name, "segment.ms") == "60000"
        assert deployment.get_topic_config(name, "message.timestamp.type") == "LogAppendTime"
    assert deployment.get_topic_config("tracks", "retention.ms") == "2592000000"
    assert deployment.get_topic_config("state.l1.4", "cleanup.policy") == "compact"


def test_process_without_retention_setting_keeps_that_of_the_deployment(deploy):
    deployment = deploy(pixel_retention=3600)
    del deployment.settings["pixel_retention"]
    assert deployment.run_command("produce", "sim://1/0?seconds=1&pixels=0", "--no-wait").returncode == 0
    assert deployment.get_topic_config("frames", "retention.ms") == "3600000"


@pytest.mark.parametrize("clock_offset_seconds", [-1200, 7200])
def test_records_of_producer_with_wrong_clock_get_broker_time(deploy, clock_offset_seconds):
    deployment = deploy()
    start_time = time.time()
    options = {
        "program": [sys.executable, "-c", SKEWED_CLOCK_SCRIPT],
        "CLOCK_OFFSET_SECONDS": str(clock_offset_seconds),
    }
    deployment.start("produce", "sim://1/0?seconds=1&pixels=0", "--no-wait", **options).wait_for_success()
    timestamps = deployment.start_reader("frames", lambda record: record.timestamp / 1000).events
    wait_until(lambda: len(timestamps) == 26)
    assert start_time <= min(timestamps) <= max(timestamps) <= time.time()


def test_worker_refuses_changed_partition_count_with_remedy(deploy):
    deployment = deploy()
    deployment.admin.create_partitions({f"{deployment.prefix}detections": 6})
    result = deployment.run_command("worker", "l1")
    assert result.returncode == 1
    assert "6 partitions" in result.stderr
    assert "purge --state" in result.stderr
    assert deployment.run_command("purge", "--state", "--yes").returncode == 0
    assert deployment.run_command("doctor").returncode == 0


def test_clients_connect_with_tls_and_sasl_and_print_no_password(server, tmp_path):
    security = {
        "security_protocol": "sasl_ssl",
        "ssl_cafile": server.certificate_path,
        "sasl_username": SUPERUSER,
        "sasl_password": PASSWORD,
    }
    with Deployment(server.sasl_ssl_address, tmp_path, **security) as deployment:
        (worker,) = deployment.start_workers("detect")
        deployment.start("produce", "sim://1/0?seconds=1&pixels=0", "--no-wait").wait_for_success()
        wait_until(lambda: worker.get_metric("frames_published_total") == 25)
        result = deployment.run_command("tail", TRACKBUS_SASL_PASSWORD="wr0ng-one")
    assert result.returncode == 1
    assert len(result.stderr.splitlines()) == 1
    assert "wr0ng" not in result.stderr
    assert PASSWORD not in worker.log
