"""The arguments of `query` and `search`. They use argparse: loading typer and pydantic takes four times a query."""

import argparse
import os
from pathlib import Path
from typing import NoReturn

from trackcore.errors import InvalidInputError
from trackcore.history.queries import QUERY_KINDS

COMMAND_SUMMARIES = {
    "query": "Ask the history who was where and when, who crossed a line, and who visited a zone.",
    "search": "List the people in the history who look most like a photo, and write a contact sheet.",
}
CONTACT_SHEET_NAME = "contact-sheet.jpg"


class UsageError(InvalidInputError):
    """The command line is malformed."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def create_parser(command: str) -> argparse.ArgumentParser:
    """`command` is a key of COMMAND_SUMMARIES. The parser raises UsageError for malformed arguments."""
    parser = _Parser(f"trackbus {command}", description=COMMAND_SUMMARIES[command], allow_abbrev=False)
    if command == "query":
        _add_query_arguments(parser)
    else:
        _add_search_arguments(parser)
    _add_shared_arguments(parser)
    return parser


def _add_query_arguments(parser: argparse.ArgumentParser) -> None:
    # With `choices`, argparse would report the value of a mistyped option as a bad kind. The query checks the kind.
    parser.add_argument(
        "kind",
        nargs="?",
        metavar="|".join(QUERY_KINDS),
        help="Default: visits with --zone, crossings with --line, and else segments.",
    )
    parser.add_argument("--zone", help="Only this zone, or those who visited it.")
    parser.add_argument("--line", help="Only this line, or those who crossed it.")
    parser.add_argument("--person", type=int, metavar="ID", help="Only this global ID, from before or after a merge.")


def _add_search_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("photo", type=Path, help="A crop of a person, or a photo that shows one.")
    parser.add_argument("--box", metavar="X1,Y1,X2,Y2", help="The person, in the upright photo's pixels.")
    parser.add_argument("--limit", type=int, default=5, help="How many people to list, up to 100. Default: 5.")
    parser.add_argument(
        "--sheet", type=Path, help=f"The contact sheet to write. Default: {CONTACT_SHEET_NAME} beside the history."
    )
    parser.add_argument("--appearance", help="The pipeline's --appearance, if that is a file.")


def _add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--at", metavar="TIME", help="One second, minute or day: 14:03, ISO 8601 or seconds.")
    parser.add_argument("--from", "--since", dest="start", metavar="TIME", help="From this time on.")
    parser.add_argument("--to", "--until", dest="end", metavar="TIME", help="Before this time.")
    parser.add_argument("--camera", help="Only this camera.")
    parser.add_argument("--site", help="Only this site.")
    parser.add_argument(
        "--format", type=str.lower, choices=("table", "csv", "json"), default="table", help="Default: table."
    )
    parser.add_argument(
        "--timezone",
        default=_get_variable("TRACKBUS_TIMEZONE"),
        help="Of times of day, such as Europe/Berlin. Default: the writer's.",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=_get_variable("TRACKBUS_OUT"),
        help="The output directory, or a history's file. Default: out.",
    )
    parser.add_argument(
        "--config",
        type=Path,
        default=_get_variable("TRACKBUS_CONFIG"),
        metavar="FILE.toml",
        help="A site file that sets `out`.",
    )


def _get_variable(name: str) -> str | None:
    """An empty environment variable counts as unset."""
    return os.environ.get(name) or None
