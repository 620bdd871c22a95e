"""A user with least privilege, on a broker with an authorizer."""

import pytest
from kafka.admin import (
    ACL,
    ACLOperation,
    ACLPermissionType,
    ACLResourcePatternType,
    ResourcePattern,
    ResourceType,
)

from tests.support.deployment import Deployment
from tests.support.kafka_events import get_frame_numbers, make_moving_detections
from tests.support.kafka_server import PASSWORD, RESTRICTED_USER
from tests.support.reports import Visit, create_reports
from trackbus.topology import ROLES

pytestmark = pytest.mark.kafka

SOURCE = "a=sim://1/0?seconds=2&pixels=0"


@pytest.fixture
def deployment(server, tmp_path):
    """Its own clients are superusers. The processes that it starts are the restricted user."""
    with Deployment(server.address, tmp_path, partitions=1) as deployment:
        deployment.environment_overrides = {
            "TRACKBUS_BOOTSTRAP": server.sasl_ssl_address,
            "TRACKBUS_SECURITY_PROTOCOL": "sasl_ssl",
            "TRACKBUS_SSL_CAFILE": str(server.certificate_path),
            "TRACKBUS_SASL_USERNAME": RESTRICTED_USER,
            "TRACKBUS_SASL_PASSWORD": PASSWORD,
        }
        yield deployment


def add_acls(deployment, resource_type, name_prefix, *operations, permission="ALLOW"):
    pattern = ResourcePattern(
        ResourceType[resource_type], deployment.prefix + name_prefix, ACLResourcePatternType.PREFIXED
    )
    acls = [
        ACL(f"User:{RESTRICTED_USER}", "*", ACLOperation[operation], ACLPermissionType[permission], pattern)
        for operation in operations
    ]
    assert not deployment.admin.create_acls(acls)["failed"]


def grant_documented_acls(deployment):
    add_acls(deployment, "TOPIC", "", "READ", "WRITE", "DESCRIBE_CONFIGS")
    add_acls(deployment, "GROUP", "trackbus.", "READ")
    add_acls(deployment, "TRANSACTIONAL_ID", "trackbus.", "WRITE")


def get_broker_verdict(deployment):
    return next(line for line in deployment.run_command("doctor").stdout.splitlines() if " broker: " in line)


def test_pipeline_runs_with_documented_acls(deployment):
    grant_documented_acls(deployment)
    deployment.start_workers(*ROLES)
    deployment.start("produce", SOURCE).wait_for_success()
    assert get_frame_numbers(deployment.start_reader("tracks").wait_for_events(50, "tracks")) == list(range(1, 51))
    assert get_broker_verdict(deployment).startswith("ok")


def test_identity_without_access_to_its_optional_topic_publishes_global_ids(deployment):
    grant_documented_acls(deployment)
    add_acls(deployment, "TOPIC", "tracks.global", "WRITE", permission="DENY")
    (worker,) = deployment.start_workers("identity")
    deployment.send_events("tracklets", create_reports("a", [Visit(1, 1, 20)]))
    identities = deployment.start_reader("identities").wait_for_events(20, "identities")
    assert [assignment["global_id"] for event in identities for assignment in event["assignments"]] == [1]
    worker.wait_for_log("tracks.global does not exist or is not writable")
    assert deployment.sum_offsets("tracks.global") == 0


def test_unsafe_topic_settings_that_cannot_be_set_are_refused_with_remedy(deployment):
    grant_documented_acls(deployment)
    deployment.set_topic_config("frames", "retention.ms", None)
    deployment.set_topic_config("state.l2.1", "cleanup.policy", None)

    producer = deployment.run_command("produce", SOURCE, "--no-wait")
    assert producer.returncode == 1
    assert "frames has retention.ms=604800000: set retention.ms=600000" in producer.stderr
    assert deployment.sum_offsets("frames") == 0
    worker = deployment.run_command("worker", "l2")
    assert worker.returncode == 1
    assert "set cleanup.policy=compact" in worker.stderr
    verdict = get_broker_verdict(deployment)
    assert verdict.startswith("FIX")
    assert "set retention.ms=600000" in verdict
    assert "set cleanup.policy=compact" in verdict


def test_processes_without_group_acls_are_refused_with_remedy(deployment):
    add_acls(deployment, "TOPIC", "", "READ", "WRITE", "DESCRIBE_CONFIGS")
    producer = deployment.run_command("produce", SOURCE)
    assert producer.returncode == 1
    assert f"Describe on group {deployment.prefix}trackbus.detect" in producer.stderr
    assert deployment.run_command("produce", SOURCE, "--no-wait").returncode == 0

    add_acls(deployment, "GROUP", "trackbus.", "DESCRIBE")
    worker = deployment.start("worker", "identity")
    assert worker.wait_for_exit_code() == 1
    assert f"Read on the group {deployment.prefix}trackbus.identity" in worker.log


def test_worker_whose_output_topic_is_denied_commits_no_offset(deployment):
    grant_documented_acls(deployment)
    (worker,) = deployment.start_workers("l1")
    add_acls(deployment, "TOPIC", "tracks.l1", "ALL", permission="DENY")  # after the checks, before the first send
    deployment.run_command("tail", "--topic", "tracks.l1")  # returns once the broker enforces the ACL
    deployment.send_events("detections", make_moving_detections(range(1, 51)))
    assert worker.wait_for_exit_code() == 1
    assert "tracks.l1" in worker.log
    assert sum(deployment.topics.fetch_committed_offsets("l1").values()) == 0
