"""The docs' examples run, and what they name exists."""

import json
import re
import shlex
import threading

import av
import numpy as np
import pytest
import typer.main

from monitoring.definitions import METRIC_DEFINITIONS
from producers.config import CameraConfig
from tests.support.processes import ROOT
from tests.support.scenes import write_sequence, write_video
from trackbus.cli import commands, console, history_parser
from trackbus.cli.options import format_default, format_description
from trackbus.config.loader import load_configuration
from trackbus.config.settings import Settings

PAGES = {
    str(path.relative_to(ROOT)): path.read_text() for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
TYPER_COMMANDS = typer.main.get_command(commands.app).commands


def find_code_blocks(page, language):
    return [code for block_language, code in CODE_BLOCK.findall(PAGES[page]) if block_language == language]


def find_commands(page):
    """Returns the arguments of each `trackbus` command in the page's shell blocks."""
    lines = "".join(find_code_blocks(page, "sh")).replace("\\\n", " ").replace(" && ", "\n").splitlines()
    command_lines = [re.split(r" [>|&]", line)[0] for line in lines if line.startswith("trackbus ")]
    return [shlex.split(line, comments=True)[1:] for line in command_lines]


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", PAGES[page]), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def run_commands(tmp_path, monkeypatch):
    """A function that runs, in this process and in `tmp_path`, those commands of a page that contain a text."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(console, "stop_on_signal", lambda stop=None: stop or threading.Event())

    def run_matching_commands(page, text):
        matching_commands = [arguments for arguments in find_commands(page) if text in " ".join(arguments)]
        assert matching_commands
        for arguments in matching_commands:
            assert not commands.app(arguments, standalone_mode=False)

    return run_matching_commands


@pytest.mark.parametrize("page", [page for page in PAGES if find_code_blocks(page, "python")])
def test_python_examples_run_and_their_assertions_hold(page, run_commands):
    if page == "docs/consumers.md":
        run_commands(page, "sim://")
    for code in find_code_blocks(page, "python"):
        exec(code, {})


def test_simulated_video_example_writes_a_video_and_tracks(run_commands, tmp_path):
    run_commands("docs/running.md", "sim://")
    events = [json.loads(line) for line in (tmp_path / "out/street.jsonl").read_text().splitlines()]
    assert all(event["ids"] for event in events)
    with av.open(tmp_path / "out/street.mp4") as video:
        assert len(list(video.decode(video=0))) == len(events) == 50


def test_detections_example_gives_one_track(run_commands, tmp_path):
    (tmp_path / "boxes.csv").write_text(find_code_blocks("docs/detectors.md", "csv")[0])
    write_video(tmp_path / "clip.mp4", [np.full((240, 320, 3), 200, np.uint8)] * 3)
    run_commands("docs/detectors.md", "boxes.csv")
    assert [json.loads(line)["ids"] for line in (tmp_path / "out/clip.jsonl").read_text().splitlines()] == [[1]] * 3


def test_evaluation_example_scores_its_run(run_commands, tmp_path, capsys):
    write_sequence(tmp_path / "MOT17/train/a", "sim://7/0?seconds=4&fps=10")
    run_commands("docs/evaluation.md", "MOT17/train")
    label, hota, *_ = capsys.readouterr().out.splitlines()[-1].split()
    assert label == "all"
    assert float(hota) > 50


@pytest.mark.parametrize("page", [page for page in PAGES if find_commands(page)])
def test_shell_examples_parse(page):
    for name, *arguments in find_commands(page):
        if name in history_parser.COMMAND_SUMMARIES:
            history_parser.create_parser(name).parse_args(arguments)
        else:
            values = TYPER_COMMANDS[name].make_context(name, arguments).params
            if name not in ("calibrate", "eval"):  # their --out and --site are not settings
                Settings(**{key: value for key, value in values.items() if key in Settings.model_fields and value})


def test_example_site_file_loads(tmp_path, monkeypatch):
    monkeypatch.setenv("ENTRANCE_PASSWORD", "x")
    (tmp_path / "site.toml").write_text(find_code_blocks("docs/site.md", "toml")[0])
    assert list(load_configuration({}, tmp_path / "site.toml", []).cameras) == ["entrance", "till"]


def test_consumer_example_equals_the_file_that_runs_on_kafka():
    assert find_code_blocks("docs/consumers.md", "py") == [(ROOT / "examples/read_tracks.py").read_text()]


def test_every_setting_is_listed_as_its_help_describes_it():
    for name in Settings.model_fields:
        assert f"| `{name}` | {format_default(name)} | {format_description(name)} |" in PAGES["docs/settings.md"]


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("docs/cli.md", TYPER_COMMANDS),
        ("docs/site.md", CameraConfig.model_fields),
        ("docs/monitoring.md", [metric.name for metric in METRIC_DEFINITIONS.values()]),
        ("docs/monitoring.md", re.findall(r"alert: (\w+)", (ROOT / "monitoring/alerts.yml").read_text())),
    ],
    ids=["commands", "camera keys", "metrics", "alerts"],
)
def test_reference_lists_every_name(page, names):
    assert [name for name in names if not re.search(f"`{name}(_total)?`", PAGES[page])] == []


def test_readme_links_to_every_page():
    assert [page for page in PAGES if f"]({page})" not in PAGES["README.md"]] == ["README.md"]


def test_links_and_their_anchors_exist():
    broken_links = []
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", CODE_BLOCK.sub("", text)):
            path = (ROOT / page).parent.joinpath(target).resolve() if target else ROOT / page
            if not path.exists() or (anchor and anchor not in list_anchors(str(path.relative_to(ROOT)))):
                broken_links.append(f"{page}: {target}#{anchor}")
    assert broken_links == []


def test_tests_that_the_failures_page_names_exist():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    cells = re.findall(r"\| (`[^|]*`) \|$", PAGES["docs/failures.md"], re.MULTILINE)
    assert cells
    assert [name for cell in cells for name in re.findall(r"\w+", cell) if f"def test_{name}" not in tests] == []
