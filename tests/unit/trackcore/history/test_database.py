import contextlib
import sqlite3

import pytest

from tests.support.history import select_rows, write_history
from tests.support.processes import ROOT
from trackcore import History, InvalidInputError
from trackcore.history.schema import DATA_TABLES

VERSION_1_DUMP = ROOT / "tests/fixtures/history-schema-1.sql"  # never regenerated


def execute_script(path, script):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)
    return path


def test_history_of_version_1_opens_and_continues(tmp_path):
    path = write_history(execute_script(tmp_path / "history.db", VERSION_1_DUMP.read_text()), [])
    history = History(path)
    assert history.query("people") == [
        {"site": "site", "global_id": 1, "start_time": 0, "end_time": 1.8, "camera_count": 1}
    ]
    assert [row["count"] for row in history.query("counts", person=2)] == [1, 1]
    assert len(history.query("tracks")) == 10


def test_schema_with_version_1_is_unchanged(tmp_path):
    statement = "SELECT name, sql FROM sqlite_schema ORDER BY name"
    pinned_path = execute_script(tmp_path / "pinned.db", VERSION_1_DUMP.read_text())
    new_path = write_history(tmp_path / "new.db", [])
    assert select_rows(new_path, "PRAGMA user_version") == [(1,)]
    assert select_rows(new_path, statement) == select_rows(pinned_path, statement)


def test_schema_is_documented(tmp_path):
    path = write_history(tmp_path / "history.db", [])
    lines = (ROOT / "docs/history.md").read_text().splitlines()
    for table in (*DATA_TABLES, "offsets", "metadata", "people", "tracks"):
        row = next(line for line in reversed(lines) if line.startswith(f"| `{table}`"))
        assert all(f"`{name}`" in row for _, name, *_ in select_rows(path, f"PRAGMA table_info({table})")), table


@pytest.mark.parametrize("open_history", [History, lambda path: write_history(path, [])])
@pytest.mark.parametrize(
    ("create_file", "message"),
    [
        (lambda path: path.write_text("time,camera\n" * 99), "not a trackbus history"),
        (lambda path: execute_script(path, "CREATE TABLE points (x)"), "not a trackbus history"),
        (lambda path: execute_script(write_history(path, []), "PRAGMA user_version = 2"), "version 2.*upgrade"),
    ],
)
def test_foreign_or_newer_file_is_refused_and_unchanged(tmp_path, open_history, create_file, message):
    path = tmp_path / "history.db"
    create_file(path)
    content = path.read_bytes()
    with pytest.raises(InvalidInputError, match=message):
        open_history(path)
    assert path.read_bytes() == content


def test_history_without_file_is_refused_and_not_created(tmp_path):
    with pytest.raises(InvalidInputError, match="there is no history"):
        History(tmp_path)
    assert not list(tmp_path.iterdir())


def test_history_with_uri_characters_in_its_path_opens(tmp_path):
    assert History(write_history(tmp_path / "a?mode=rw#%41.db", [])).query() == []
    assert [path.name for path in tmp_path.iterdir()] == ["a?mode=rw#%41.db"]
