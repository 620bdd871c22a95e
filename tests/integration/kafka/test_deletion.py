"""Images and embeddings leave the broker's disk. These tests read its segment files."""

import pytest
from kafka.admin import OffsetSpec

from schemas.snapshots import Snapshot, decode_snapshot, encode_snapshot
from tests.support.deployment import Deployment
from tests.support.processes import wait_until
from tests.support.scenes import create_stages, read_jpeg_frames
from trackbus.topology import ROLES

pytestmark = pytest.mark.kafka

JPEG_SIGNATURE = b"\xff\xd8\xff\xe0\x00\x10JFIF"


def wait_until_deleted(server, topic_prefix, content):
    wait_until(
        lambda: not server.find_segment_files(topic_prefix, content),
        90,
        lambda: server.find_segment_files(topic_prefix, content),
        poll_interval=0.5,
    )


def test_purge_removes_jpegs_from_active_segments(server, tmp_path):
    with Deployment(server.address, tmp_path, partitions=2) as deployment:
        deployment.send_events("frames", read_jpeg_frames({"a": "sim://1/0?seconds=1&width=320"}))
        assert server.find_segment_files(deployment.prefix, JPEG_SIGNATURE)
        assert deployment.run_command("purge", "--yes").returncode == 0
        assert deployment.sum_offsets("frames", OffsetSpec.EARLIEST) == deployment.sum_offsets("frames")
        wait_until_deleted(server, deployment.prefix, JPEG_SIGNATURE)
        assert deployment.get_topic_config("frames", "segment.ms") == "60000"


def test_state_topics_lose_crops_and_embeddings_of_removed_camera_and_silent_site(server, tmp_path):
    with Deployment(server.address, tmp_path, partitions=2, pixel_retention=8, rescue="off") as deployment:
        state_prefix = f"{deployment.prefix}state."
        deployment.start_workers(*ROLES)
        state_readers = [
            deployment.start_reader(deployment.topics.get_state_topic(role), lambda record: (record.key, record.value))
            for role in ROLES[1:]
        ]
        site_path = tmp_path / "site.toml"
        sections = [f'[cameras.{camera}]\nsource = "sim://1/0?live=1&seconds=0&fps=5&width=480"\n' for camera in "ab"]
        site_path.write_text("".join(sections))
        producer = deployment.start("produce", "--config", site_path)
        identities = deployment.start_reader("identities")
        tracks = deployment.start_reader("tracks")
        wait_until(lambda: any(event["assignments"] for event in identities.select_events("identities")), 120)
        wait_until(lambda: server.find_segment_files(state_prefix, JPEG_SIGNATURE))
        site_path.write_text(sections[0])
        tracks.wait_for_events(1, removed=True)
        producer.kill()  # so that no stream ends

        wait_until_deleted(server, deployment.prefix, JPEG_SIGNATURE)
        # Embeddings have no signature, so search for the snapshots that preceded the expired ones.
        for role, reader in zip(ROLES[1:], state_readers, strict=True):
            wait_until(lambda role=role, reader=reader: is_appearance_expired(role, dict(reader.events)), 60, role)
            final_values = {None, *dict(reader.events).values()}
            superseded = [(key, value) for key, value in reader.events if key and value not in final_values]
            assert not is_appearance_expired(role, dict(superseded))
            for value in dict(superseded).values():
                wait_until_deleted(server, state_prefix, value)


def is_appearance_expired(role, values_by_key):
    """Whether expiring the stored state once more changes nothing."""
    (stage,) = create_stages(role, rescue="off")
    for record_key, value in values_by_key.items():
        if record_key and value:
            key = record_key.decode()
            stage.store.restore(key, decode_snapshot(value, Snapshot))
            restored_value = encode_snapshot(stage.store.snapshot(key))
            stage.expire_appearance(key)
            if encode_snapshot(stage.store.snapshot(key)) != restored_value:
                return False
    return True
