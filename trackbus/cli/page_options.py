"""The console's flags that are not settings, so that a site file cannot allow its own editing."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from trackbus.cli.options import create_switch

SCRIPT_LINGER_SECONDS = 60

AllowEdits = Annotated[
    bool,
    create_switch("--allow-edits", help="Let the console save regions and calibration points to the --config file."),
]
Linger = Annotated[
    float | None,
    typer.Option(
        min=0,
        metavar="SECONDS",
        help="With --serve, exit once the sources have ended and the console has been unused this long. "
        f"Default: never on a terminal, otherwise {SCRIPT_LINGER_SECONDS}.",
    ),
]


@dataclass(frozen=True)
class PageOptions:
    site_path: Path | None = None
    allows_edits: bool = False
    linger_seconds: float | None = None
