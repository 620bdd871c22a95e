"""`purge`: deleting the events in Kafka, and the histories in the output directory."""

import contextlib
from pathlib import Path

import typer

from consumers.history.deletion import purge_history
from consumers.sinks.progress_log import PROGRESS_FILE_NAME
from trackbus.cli.history_parser import CONTACT_SHEET_NAME
from trackbus.cli.log_lines import sanitize_text
from trackbus.config.loader import ConfigurationError
from trackbus.config.settings import Settings
from trackcore.errors import InvalidInputError
from trackcore.history.database import read_metadata, read_snapshot
from trackcore.history.schema import FILE_NAME


def purge_data(settings: Settings, *, deletes_state: bool, is_confirmed: bool) -> None:
    """Raises typer.Abort if the user declines, and ConfigurationError if there is neither a broker nor a history."""
    history_paths = _find_histories(settings)
    if not (settings.bootstrap or history_paths):
        raise ConfigurationError(
            f"give the broker's address with --bootstrap HOST:PORT, or the --out of a history; {settings.out} has none"
        )
    if not is_confirmed:
        targets = [f"the history in {sanitize_text(str(settings.out))}"] if history_paths else []
        if settings.bootstrap:
            targets.insert(0, f"all of trackbus's {'events and state' if deletes_state else 'events'}")
        typer.confirm(f"Delete {' and '.join(targets)} permanently?", abort=True)
    deletes_offsets = False
    try:
        if settings.bootstrap:
            from trackbus.cli import kafka_commands

            kafka_commands.purge_topics(settings, deletes_state)
        deletes_offsets = deletes_state
    finally:  # after Kafka, or a running consumer could refill the history
        for path in history_paths:
            purge_history(path, deletes_offsets=deletes_offsets)
            for name in (CONTACT_SHEET_NAME, PROGRESS_FILE_NAME):  # they hold crops too
                path.with_name(name).unlink(missing_ok=True)
            print(sanitize_text(f"emptied: {path}"))
    if not history_paths:
        print(sanitize_text(f"{settings.out} holds no history of this deployment; give its --out to purge one"))


def _find_histories(settings: Settings) -> list[Path]:
    """A purge of Kafka spares the history of an unrelated local run that happens to be in the default directory."""
    paths = [*settings.out.glob(FILE_NAME), *sorted(settings.out.glob(f"earlier/*/{FILE_NAME}"))]
    if settings.bootstrap and "out" not in settings.model_fields_set:
        return [path for path in paths if _read_origin(path).startswith(f"{settings.prefix}tracks.global ")]
    return paths


def _read_origin(path: Path) -> str:
    """It is empty for a file that is no history."""
    with contextlib.suppress(InvalidInputError), read_snapshot(path) as connection:
        return read_metadata(connection).get("origin", "")
    return ""
