from collections import Counter

import pytest

from tests.support.faults import SHORT_FAULTS, FaultInjectionRun

pytestmark = pytest.mark.kafka


def test_deployment_with_injected_faults_matches_local_run(server, tmp_path):
    run = FaultInjectionRun([server], tmp_path, SHORT_FAULTS)
    events = run.run()
    for topic, expected in run.expected_events.items():
        assert events[topic] == expected, topic
    assert sum(len(event["assignments"]) for event in events["identities"]) > 100
    kinds = Counter((event["type"], event["camera"] is None) for event in events["counts"])
    assert min(kinds["crossing", False], kinds["visit", False], kinds["visit", True]) > 20
    assert all(rows for table, rows in events["history"].items() if table != "merges")
