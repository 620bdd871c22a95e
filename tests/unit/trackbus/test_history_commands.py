"""`query`, `search` and `purge`, in this process."""

import csv
import io
import json

import pytest
from PIL import Image
from typer.testing import CliRunner

from tests.support.history import (
    draw_person,
    dump_history,
    make_appearance_events,
    make_tracks,
    make_visit,
    write_history,
)
from tests.support.processes import run_trackbus
from trackbus.cli import kafka_commands
from trackbus.cli.commands import app
from trackbus.config.loader import ConfigurationError
from trackcore import InvalidInputError

START_TIME = 1_780_063_380  # 2026-05-29T14:03Z
UNSAFE_NAME = '=cmd|"\x1b[2J\n'


def invoke(*arguments, **options):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options).stdout


@pytest.fixture
def output_directory(tmp_path, monkeypatch):
    events = [
        *make_appearance_events([1, 2, 3], start_time=START_TIME - 60),
        make_tracks(START_TIME, 7, 2, camera=UNSAFE_NAME),
        make_visit(START_TIME, START_TIME + 2.5, 7, 2, zone="-queue"),
    ]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").mkdir()
    write_history(tmp_path / "out/history.db", events)
    return tmp_path / "out"


def test_query_as_table_prints_local_times_and_no_control_characters(output_directory):
    header, row = invoke("query", "--at", "16:03", "--timezone", "Europe/Berlin").splitlines()
    assert header.split()[:3] == ["site", "global_id", "camera"]
    assert row.isprintable()
    assert "2026-05-29 16:03:00 CEST" in row


def test_query_as_csv_keeps_names_as_text(output_directory):
    (visit,) = csv.DictReader(io.StringIO(invoke("query", "--zone=-queue", "--format", "csv")))
    assert (visit["zone"], visit["duration"], visit["iso_end_time"]) == ("'-queue", "2.5", "2026-05-29T14:03:02.500Z")
    (segment,) = csv.DictReader(io.StringIO(invoke("query", "--at", "14:03", "--format", "csv")))
    assert segment["camera"] == "'=cmd|\"\\x1b[2J\\n"


def test_query_as_json_keeps_names_exactly(output_directory):
    (output_directory.parent / "site.toml").write_text('out = "moved"')
    output_directory.rename("moved")
    rows = json.loads(invoke("query", "--person", 2, "--format", "json", "--config", "site.toml"))
    assert [row["camera"] for row in rows] == ["door", "till", UNSAFE_NAME]
    assert json.loads(invoke("query", "--person", 9, "--format", "json", "--out", "moved/history.db")) == []


def test_search_lists_segments_and_draws_the_best_match_first(output_directory):
    Image.fromarray(draw_person(2)).save("photo.png")
    rows = json.loads(invoke("search", "photo.png", "--format", "json", "--limit", 2))
    assert [(row["rank"], row["global_id"]) for row in rows[:3]] == [(1, 2)] * 3
    assert rows[-1]["rank"] == 2
    with Image.open(output_directory / "contact-sheet.jpg") as sheet:
        shirt_colour = draw_person(2)[:50].mean(axis=(0, 1))
        assert sheet.getpixel((170, 80)) == pytest.approx(shirt_colour, abs=30)
        assert sheet.getpixel((170, 310)) != pytest.approx(shirt_colour, abs=30)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["query", "--person", "x"], "--person"),
        (["query", "--cam", "door"], "--cam"),
        (["query", "persons"], "no kind 'persons'"),
        (["search"], "photo"),
    ],
)
def test_history_command_with_malformed_arguments_names_them(output_directory, arguments, cause):
    with pytest.raises(InvalidInputError, match=cause):
        invoke(*arguments)


def test_query_takes_an_output_directory_with_uri_delimiters_from_the_environment(output_directory):
    output_directory.rename("a?b#c%41 d")
    assert len(json.loads(invoke("query", "people", "--format", "JSON", env={"TRACKBUS_OUT": "a?b#c%41 d"}))) == 3


def test_purge_without_broker_empties_current_and_earlier_histories(output_directory):
    (output_directory / "earlier/1").mkdir(parents=True)
    (output_directory / "contact-sheet.jpg").touch()
    paths = [
        output_directory / "history.db",
        write_history(output_directory / "earlier/1/history.db", [make_tracks(0, 1, 1)]),
    ]
    assert "Delete the history in out" in invoke("purge", input="n\n")
    assert dump_history(paths[0])["crops"]
    invoke("purge", "--yes")
    assert not any(rows for path in paths for rows in dump_history(path).values())
    assert not (output_directory / "contact-sheet.jpg").exists()
    with pytest.raises(ConfigurationError, match="--bootstrap"):
        invoke("purge", "--yes", "--out", "missing")


def test_purge_of_kafka_spares_a_local_history_unless_it_is_named(output_directory, monkeypatch):
    monkeypatch.setattr(kafka_commands, "purge_topics", lambda *_: None)
    assert "no history of this deployment" in invoke("purge", "--yes", "--bootstrap", "unused")
    assert dump_history(output_directory / "history.db")["points"]
    invoke("purge", "--yes", "--bootstrap", "unused", "--out", "out")
    assert not dump_history(output_directory / "history.db")["points"]


def list_imported_modules(result):
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_query_command_loads_only_the_standard_library(output_directory):
    result = run_trackbus("query", "people", PYTHONPROFILEIMPORTTIME="1")
    assert len(result.stdout.splitlines()) == 4
    assert list_imported_modules(result) & {"sqlite3", "numpy", "pydantic", "rich", "typer"} == {"sqlite3"}


def test_search_command_without_numba_gives_the_compiled_kernels_scores(output_directory):
    Image.fromarray(draw_person(2)).save("photo.png")
    result = run_trackbus("search", "photo.png", "--format", "json", PYTHONPROFILEIMPORTTIME="1")
    assert json.loads(result.stdout) == json.loads(invoke("search", "photo.png", "--format", "json"))
    assert list_imported_modules(result) & {"numpy", "numba", "scipy", "pydantic"} == {"numpy"}
