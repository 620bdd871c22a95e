"""The entry point of the command line. It imports only what the requested command needs."""

import contextlib
import gc
import logging
import os
import sys
from collections.abc import Iterator

from trackbus.cli import history_parser
from trackbus.cli.log_lines import configure_logging
from trackcore.errors import TrackbusError
from trackcore.kernels.jit import disable_compilation

log = logging.getLogger("trackbus")

_USAGE_EXIT_CODE = 2
_INTERRUPTED_EXIT_CODE = 130


@contextlib.contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Imports allocate many objects and free few, so collections would add a third to their time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _run_history_command(arguments: list[str]) -> None:
    disable_compilation()  # a search embeds one crop
    with _pause_garbage_collection():
        from trackbus.cli import history_commands

        history_commands.run_command(arguments)
        gc.freeze()  # so that the collections at exit traverse nothing


def _run_typer_command(arguments: list[str]) -> int | None:
    with _pause_garbage_collection():
        import typer

        from trackbus.cli import commands
    try:
        return commands.app(arguments, standalone_mode=False, prog_name="trackbus")
    except typer.Abort:
        return _INTERRUPTED_EXIT_CODE
    except typer.exceptions.TyperException as error:
        raise history_parser.UsageError(error.format_message()) from error


def main() -> None:
    configure_logging()
    arguments = sys.argv[1:]
    exit_code = None
    try:
        if arguments and arguments[0] in history_parser.COMMAND_SUMMARIES:
            _run_history_command(arguments)
        else:
            exit_code = _run_typer_command(arguments)
    except KeyboardInterrupt:
        exit_code = _INTERRUPTED_EXIT_CODE
    except history_parser.UsageError as error:
        exit_code = _USAGE_EXIT_CODE
        if message := " ".join(str(error).split()):
            log.error("%s", message)
    except BrokenPipeError:
        os._exit(0)
    except OSError as error:
        exit_code = 1
        cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
        log.error("%s; the output is incomplete", cause)
    except TrackbusError as error:
        exit_code = 1
        log.error("%s", error)
    sys.exit(exit_code)
