"""Editing the site file while `run` or `produce` reads its cameras."""

import pytest

from tests.support.processes import Process, wait_until

SOURCE = 'source = "sim://1/0?live=1&seconds=0&pixels=0"'
COLLINEAR_POINTS = "points = [[0, 0, 0, 0], [1, 1, 1, 1], [2, 2, 2, 2], [3, 3, 3, 3]]"


def write_site(path, /, **cameras):
    path.write_text("".join(f"[cameras.{name}]\n{text}\n" for name, text in cameras.items()))


@pytest.mark.parametrize("command", ["run", pytest.param("produce", marks=pytest.mark.kafka)])
def test_invalid_section_leaves_its_camera_running_and_is_reported_until_fixed(command, tmp_path, request):
    site = tmp_path / "site.toml"
    write_site(site, key=SOURCE, path=SOURCE, points=SOURCE, removed=SOURCE)
    flags = ["--config", site]
    if command == "run":
        process = Process.start_trackbus(tmp_path, "run", *flags, "--detector", "recorded", "--out", tmp_path)
    else:
        process = request.getfixturevalue("deploy")().start("produce", *flags)

    def get_frame_counts():
        samples = [sample for sample in process.get_samples() if sample.name == "trackbus_frames_published_total"]
        return {sample.labels["camera"]: sample.value for sample in samples if sample.labels["stage"] == "producer"}

    def get_invalid_sections():
        samples = [sample for sample in process.get_samples() if sample.name == "trackbus_config_errors"]
        return {sample.labels.get("camera", "") for sample in samples if sample.value}

    def assert_running_with_errors(sections):
        previous_counts = get_frame_counts()
        wait_until(lambda: get_invalid_sections() == sections, message=lambda: process.log)
        counts = get_frame_counts()
        assert counts.keys() == {"key", "path", "points", "added"}
        assert all(counts[camera] > previous_counts.get(camera, -1) for camera in counts)  # a restart would reset it
        wait_until(lambda: all(count > counts[camera] + 5 for camera, count in get_frame_counts().items()))

    with process.wait_until_ready():
        wait_until(lambda: get_frame_counts()["key"] > 5)
        invalid_cameras = {
            "key": f"{SOURCE}\nmax_fsp = 5",
            "path": 'source = "missing.mp4"',
            "points": f"{SOURCE}\n{COLLINEAR_POINTS}",
        }
        write_site(site, **invalid_cameras, added=SOURCE)
        assert_running_with_errors({"key", "path", "points"})
        write_site(site, key=SOURCE, path=SOURCE, points=SOURCE, added=SOURCE)
        valid_text = site.read_text()
        site.write_text(valid_text.replace("cameras.key", "camera.key"))
        assert_running_with_errors({""})
        site.write_text(valid_text)
        assert_running_with_errors(set())
        if command == "run":
            site.write_text(f"{valid_text}max_fsp = 5\n")
            assert_running_with_errors({"added"})
            process.popen.terminate()
            assert process.wait_for_exit_code() == 1
    assert all(cause in process.log for cause in ("max_fsp", "missing.mp4", "collinear", "valid again"))
    assert ": changed" not in process.log
