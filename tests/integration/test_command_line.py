import importlib.metadata
import json
import os
import pty
import re
import resource
import signal
import subprocess
import time

import av
import pytest

from tests.support.processes import (
    TRACKBUS_COMMAND,
    Process,
    find_free_port,
    make_environment,
    run_local,
    run_trackbus,
    wait_until,
)
from tests.support.scenes import write_sequence

MODEL_FREE_FLAGS = ["--detector", "recorded", "--segmenter", "grabcut"]
FORMAT_FLAGS = ["--format", "jsonl", "--format", "mot", "--format", "mp4"]


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def count_frames(video):
    with av.open(str(video)) as container:
        return sum(1 for _ in container.decode(video=0))


def test_run_writes_every_format_and_eval_scores_it(tmp_path):
    sequences = [
        write_sequence(tmp_path / f"suite/{n}", f"sim://3/{n}?seconds=8&width=480", video=True) for n in range(2)
    ]
    output_directory = tmp_path / "out"
    summary = run_local(
        *sequences, *MODEL_FREE_FLAGS, *FORMAT_FLAGS, "--format", "crops", "--out", output_directory
    ).stdout
    assert "400 frames from 2 cameras" in summary and "mask rescues: 0 " not in summary
    assert [event["number"] for event in read_json_lines(output_directory / "0.jsonl")] == list(range(1, 201))
    assert count_frames(output_directory / "1.mp4") == 200
    assert any(
        {path.name[0] for path in person.iterdir()} == {"0", "1"} for person in (output_directory / "people").iterdir()
    )
    assert json.loads(run_trackbus("eval", tmp_path / "suite", output_directory, "--json").stdout)["all"]["IDF1"] > 85
    site = json.loads(run_trackbus("eval", tmp_path / "suite", output_directory, "--json", "--site").stdout)
    assert site["as published"]["IDF1"] > 85


def test_eval_matches_a_case_computed_by_hand(tmp_path):
    """One person in ten frames: found in nine, under a second ID from frame 7."""
    sequence = write_sequence(tmp_path / "s", "sim://1/0?seconds=0.4")
    (sequence / "gt/gt.txt").write_text("".join(f"{n},1,10,10,40,90,1,1,1\n" for n in range(1, 11)))
    (tmp_path / "s.txt").write_text("".join(f"{n},{1 + (n > 6)},10,10,40,90,1,-1,-1,-1\n" for n in range(1, 10)))
    scores = json.loads(run_trackbus("eval", sequence, tmp_path, "--json").stdout)["all"]
    assert scores == {"HOTA": 67.08, "MOTA": 80, "MOTP": 100, "IDF1": 63.16, "IDSW": 1, "FP": 0, "FN": 1}


def test_demo_needs_no_model_and_says_that_it_is_simulated(tmp_path):
    result = run_trackbus("demo", "--seconds", 2, "--port", 0, cwd=tmp_path, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path))
    assert result.returncode == 0 and "simulated" in result.stdout
    assert any(event["ids"] for event in read_json_lines(tmp_path / "out/view-4.jsonl"))


@pytest.mark.parametrize(("is_terminal", "expected_text"), [(True, "Ctrl-C stops it"), (False, "stops after 30 s")])
def test_demo_without_seconds_says_how_long_it_runs(tmp_path, is_terminal, expected_text):
    read_descriptor, write_descriptor = pty.openpty() if is_terminal else os.pipe()
    command = [*TRACKBUS_COMMAND, "demo", "--port", "0"]
    with (
        open(read_descriptor) as output,
        subprocess.Popen(command, stdout=write_descriptor, cwd=tmp_path, env=make_environment()) as process,
    ):
        os.close(write_descriptor)
        first_line = output.readline()
        process.kill()
    assert expected_text in first_line


def test_run_with_serve_in_a_script_exits_once_the_page_is_unused(tmp_path):
    flags = ["--detector=recorded", "--serve", "--port=0", "--linger=0.5", "--out", tmp_path]
    assert "until it is unused for 0.5 s" in run_local("sim://1/0?pixels=false&seconds=1", *flags).stderr


def test_demo_takes_the_settings_of_its_config_file(tmp_path):
    (tmp_path / "site.toml").write_text('out = "results"\nformat = "mot"\nport = 0\n')
    result = run_trackbus("demo", "--seconds", 1, "--cameras", 1, "--config", "site.toml", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "results/view-1.txt").read_text()


def test_version_is_that_of_the_package():
    assert run_trackbus("--version").stdout == f"trackbus {importlib.metadata.version('trackbus')}\n"


def test_help_lists_choices_only_for_settings_that_have_them():
    help_text = run_trackbus("run", "--help", COLUMNS="300").stdout
    assert "One of: link, window, off." in help_text
    assert not re.search("One of: (str|int|float|bool)", help_text)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run missing.mp4", "missing.mp4: there is no such file"),
        ("run text.mp4", "cannot read text.mp4 as a video"),
        ("run sim://1/0 --tracker bytetrak", "did you mean 'bytetrack'"),
        ("run sim://1/0 --trackr x", "--trackr"),
        ("run sim://1/0 --detector nobody/nothing", "cannot download the model nobody/nothing"),
        ("run sim://1/0?pixels=0", "--detector recorded"),
        ("worker l1 --bootstrap 127.0.0.1:{port}", "cannot reach Kafka at 127.0.0.1"),
        ("demo --host 0.0.0.0", "needs a --token"),
        ("run sim://1/0 --format crops --no-identity", "cannot be used with --no-identity"),
        ("eval . .", "no MOTChallenge directory"),
    ],
)
def test_user_error_prints_one_line_with_the_cause(tmp_path, arguments, cause):
    (tmp_path / "text.mp4").write_text("no video")
    closed_endpoint = f"http://127.0.0.1:{find_free_port()}"
    result = run_trackbus(*arguments.format(port=find_free_port()).split(), cwd=tmp_path, HF_ENDPOINT=closed_endpoint)
    (line,) = (
        line for line in result.stderr.splitlines() if not line.startswith(("compiling", "downloading", "importing"))
    )
    assert result.returncode and line.startswith("error: ") and cause in line


def test_sources_without_images_warn_once(tmp_path):
    log = run_local("sim://1/0?pixels=0", "sim://1/1?pixels=0", "--detector", "recorded", "--out", tmp_path).stderr
    assert log.count("without mask recovery") == 1


def test_ctrl_c_leaves_valid_files(tmp_path):
    source = "a=sim://1/0?seconds=9999&width=320"
    with Process.start_trackbus(
        tmp_path, "run", source, *MODEL_FREE_FLAGS, *FORMAT_FLAGS, "--out", tmp_path / "out"
    ) as process:
        wait_until(lambda: process.get_metric("frames_published_total", stage="l2") > 50, 200)
        process.popen.send_signal(signal.SIGINT)
        assert process.popen.wait(30) == 130
    assert count_frames(tmp_path / "out/a.mp4") == read_json_lines(tmp_path / "out/a.jsonl")[-1]["number"] > 50
    assert (tmp_path / "out/a.txt").read_text().endswith(",-1\n")


def test_outputs_are_distinct_stay_inside_out_and_overwrite_nothing(tmp_path):
    sequences = [write_sequence(tmp_path / name / "cam", "sim://1/0?seconds=1") for name in "ab"]
    output_directory = tmp_path / "deep/out"
    output_directory.mkdir(parents=True)
    (output_directory / "a-cam.jsonl").write_text("earlier")
    run_local(*sequences, f"../x={sequences[0]}", "--detector", "recorded", "--out", output_directory)
    assert list(output_directory.parent.iterdir()) == [output_directory]
    assert {read_json_lines(path)[0]["camera"] for path in output_directory.glob("*.jsonl")} == {
        "a-cam",
        "b-cam",
        "../x",
    }
    assert (output_directory / "earlier/1/a-cam.jsonl").read_text() == "earlier"


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--format=jsonl --no-history", "the output is incomplete"),
        ("--format=mp4 --no-history", "the output is incomplete"),
        ("--history", "cannot use the history"),
    ],
)
def test_full_disk_is_an_error(tmp_path, flags, message):
    arguments = ["sim://1/0?seconds=4&width=320", *MODEL_FREE_FLAGS, *flags.split(), "--out", tmp_path]
    run_local(*arguments)  # so that nothing is left to compile
    result = subprocess.run(
        [*TRACKBUS_COMMAND, "run", *arguments],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)),
        capture_output=True,
        text=True,
        env=make_environment(),
    )
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr


def test_huge_image_is_refused_under_a_memory_limit(tmp_path):
    (tmp_path / "huge.y4m").write_bytes(b"YUV4MPEG2 W16000 H16000 F25:1 C420\nFRAME\n" + bytes(1000))
    result = subprocess.run(
        [*TRACKBUS_COMMAND, "run", tmp_path / "huge.y4m"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (600 << 20, 600 << 20)),
        capture_output=True,
        text=True,
        env=make_environment(OPENBLAS_NUM_THREADS="1"),
    )
    assert result.returncode == 1 and "8192" in result.stderr


def test_cameras_are_added_changed_and_removed_while_the_others_go_on(tmp_path):
    site, source = tmp_path / "site.toml", 'source = "sim://1/0?live=1&seconds=0&pixels=0"\n'
    site.write_text(f"[cameras.stays]\n{source}[cameras.changes]\n{source}[cameras.goes]\n{source}")
    with Process.start_trackbus(tmp_path, "run", "--config", site, *MODEL_FREE_FLAGS, "--out", tmp_path) as process:
        wait_until(lambda: process.get_metric("frames_published_total", stage="l2") > 30, 200)
        site.write_text("[cameras.stays")
        wait_until(lambda: "stay as they were" in process.log)
        site.write_text(f"[cameras.stays]\n{source}[cameras.changes]\n{source}max_fps = 5\n[cameras.comes]\n{source}")
        wait_until(lambda: process.get_metric("frames_published_total", stage="l2", camera="comes") > 10)
        time.sleep(0.5)
        assert {sample.labels.get("camera") for sample in process.get_samples()} == {None, "stays", "changes", "comes"}
        process.stop()
    stays, changes = read_json_lines(tmp_path / "stays.jsonl"), read_json_lines(tmp_path / "changes.jsonl")
    assert [event["number"] for event in stays] == list(range(1, len(stays) + 1))
    assert changes[-1]["fps"] == 5 and min(changes[-1]["ids"]) > max(changes[0]["ids"])


def test_doctor_names_each_failed_check(tmp_path):
    cameras = ["good=sim://1/0", "slow=sim://1/0?fps=1", "gone=gone.mp4"]
    result = run_trackbus("doctor", *cameras, *MODEL_FREE_FLAGS, "--appearance", "gone.onnx", cwd=tmp_path)
    verdicts = {line[4:].partition(":")[0]: line[:3].strip() for line in result.stdout.splitlines()}
    assert result.returncode == 1 and {"configuration", "broker", "GPU"} < verdicts.keys()
    assert {name for name, verdict in verdicts.items() if verdict == "FIX"} == {
        "camera slow",
        "camera gone",
        "detect models",
    }
