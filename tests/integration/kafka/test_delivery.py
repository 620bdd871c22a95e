"""A file passes every running stage, even if workers are down for longer than the retention."""

import pytest
from kafka.admin import OffsetSpec

from tests.support.deployment import to_wire_maps
from tests.support.kafka_events import get_frame_numbers
from tests.support.local_reference import run_locally
from tests.support.processes import wait_until
from trackbus.topology import ROLES, STAGES

pytestmark = pytest.mark.kafka

FRAME_COUNT = 500
URL = f"sim://1/0?fps=10&seconds={FRAME_COUNT // 10}&pixels=0"
DETECT_SECONDS_PER_FRAME = 0.02  # so that the file is still in flight at each fault


def start_workers(deployment):
    workers = {"detect": deployment.start_slow_worker("detect", DETECT_SECONDS_PER_FRAME)}
    workers |= dict(zip(ROLES[1:], deployment.start_workers(*ROLES[1:]), strict=True))
    workers["detect"].wait_until_ready()
    return workers


def wait_for_more_tracks(tracks):
    tracks.wait_for_events(len(tracks.select_events()) + 20, "tracks")


def read_file_offsets(deployment, role):
    """Returns a list that fills with the offsets of the file's records in the input of `role`, and -1 for others."""
    return deployment.start_reader(
        STAGES[role].input_topic, lambda record: record.offset if record.headers else -1
    ).events


def wait_for_unread_input(deployment, role, file_offsets):
    """Returns the offset of a record of the file that the stopped `role` has not committed."""
    committed_offset = sum(deployment.topics.fetch_committed_offsets(role).values())
    wait_until(lambda: max(file_offsets) >= committed_offset)
    return max(file_offsets)


def wait_until_expired(deployment, role, offset):
    wait_until(lambda: deployment.sum_offsets(STAGES[role].input_topic, OffsetSpec.EARLIEST) > offset)


def test_file_producer_resends_what_expired_at_any_stage(deploy):
    deployment = deploy(partitions=1, pixel_retention=4)
    workers = start_workers(deployment)
    tracks = deployment.start_reader("tracks")
    identities = deployment.start_reader("identities")
    file_offsets = {role: read_file_offsets(deployment, role) for role in ROLES}
    producer = deployment.start("produce", f"a={URL}")
    for role in ROLES:
        wait_for_more_tracks(tracks)
        if role == "l2":
            workers[role].kill()  # its pending frames must survive, although the input to replay is gone
        else:
            workers[role].stop()
        wait_until_expired(deployment, role, wait_for_unread_input(deployment, role, file_offsets[role]))
        assert producer.is_running
        deployment.start_workers(role)
    producer.wait_for_success()

    expected = run_locally({"a": URL})
    tracks.wait_for_events(1)
    assert tracks.select_events() == to_wire_maps(expected.tracks)
    identities.wait_for_events(len(expected.identities), "identities")
    assert identities.events == to_wire_maps(expected.identities)
    for role in ROLES:
        assert f"{STAGES[role].input_topic}, partition 0: sent" in producer.log


def test_rerun_restores_frames_lost_between_stages_and_reports_lost_tracklets(deploy):
    deployment = deploy(partitions=1)
    workers = start_workers(deployment)
    tracks = deployment.start_reader("tracks")

    def lose_input(role):
        """Stops `role` and the producer in mid-file, and deletes that stage's unread input."""
        file_offsets = read_file_offsets(deployment, role)
        producer = deployment.start("produce", f"a={URL}")
        wait_for_more_tracks(tracks)
        workers[role].stop()
        partitions = deployment.topics.get_partitions(STAGES[role].input_topic)
        wait_for_unread_input(deployment, role, file_offsets)
        producer.popen.terminate()
        assert producer.wait_for_exit_code() == 1
        assert "run the same command to continue" in producer.log
        for upstream_role in ROLES[: ROLES.index(role)]:
            deployment.wait_until_drained(upstream_role)
        deployment.admin.delete_records(deployment.topics.fetch_offsets(partitions))
        (workers[role],) = deployment.start_workers(role)

    for role in ROLES[1:]:
        lose_input(role)
    identities = deployment.start_reader("identities")
    producer = deployment.start("produce", f"a={URL}")
    assert producer.wait_for_exit_code() == 1
    assert "tracklets of a expired" in producer.log
    tracks.wait_for_events(1)
    assert get_frame_numbers(tracks.select_events()) == list(range(1, FRAME_COUNT + 1))
    last_track_id = max(tracks.select_events()[-30]["ids"])
    wait_until(
        lambda: any(
            entry["track"] == last_track_id
            for event in identities.select_events("identities")
            for entry in event["assignments"]
        )
    )
