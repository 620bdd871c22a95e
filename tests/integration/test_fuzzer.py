import subprocess
import sys

from tests.support.processes import make_environment


def test_extreme_events_cause_no_hang_or_crash_and_leave_the_healthy_camera_unchanged():
    command = [sys.executable, "-m", "tests.support.fuzzer", "--rounds", "50"]
    result = subprocess.run(command, env=make_environment(), capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
    assert "0 of 50 rounds failed" in result.stdout
