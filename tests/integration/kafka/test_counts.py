"""The analytics stage beside a file's producer."""

import pytest

from tests.support.deployment import to_wire_maps
from tests.support.local_reference import run_locally
from trackbus.config.loader import load_configuration
from trackbus.topology import ROLES

pytestmark = pytest.mark.kafka

SITE_FILE = """
[cameras.a]
source = "sim://3/0?seconds=20&fps=10&pixels=0"
lines = { middle = [[0.5, 0], [0.5, 1]] }
zones = { queue = [0.2, 0.3, 0.8, 1] }
"""


def test_analytics_started_after_the_producer_has_finished_matches_local_run(deploy, tmp_path):
    deployment = deploy(partitions=1)
    (tmp_path / "site.toml").write_text(SITE_FILE)
    deployment.start_workers(*ROLES)
    deployment.start("produce", "--config", tmp_path / "site.toml").wait_for_success()

    (worker,) = deployment.start_workers("analytics")
    expected = to_wire_maps(run_locally(load_configuration({}, tmp_path / "site.toml", []).cameras).counts)
    counts = deployment.start_reader("counts")
    counts.wait_for_events(sum(event["type"] == "occupancy" for event in expected), "occupancy")
    assert counts.events == expected
    assert worker.get_metric("crossings_total") == len(counts.select_events("crossing")) > 0
