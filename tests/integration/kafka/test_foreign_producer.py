"""The producer that docs/events.md shows, against real workers."""

import re
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

pytestmark = pytest.mark.kafka


def test_documented_producer_gives_one_named_track(deploy):
    deployment = deploy(rescue="off")
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/events.md").read_text(), re.DOTALL)
    deployment.start_workers("l1", "l2")
    tracks = deployment.start_reader("tracks")
    arguments = [deployment.settings["bootstrap"], f"{deployment.prefix}detections"]
    subprocess.run([sys.executable, "-c", code, *arguments], check=True, timeout=60)
    tracks.wait_for_events(1)
    events = tracks.select_events()
    assert [(event["ids"], event["class_names"]) for event in events] == [([1], ["person"])] * 50
    assert events[-1]["boxes"][0] == pytest.approx([296, 200, 356, 380], abs=3)
