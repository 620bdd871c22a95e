"""All commands. Each imports what it needs, so that --help is quick."""

import importlib.metadata
import json
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from producers.config import CameraConfig, parse_source_arguments
from trackbus.cli.history_parser import COMMAND_SUMMARIES
from trackbus.cli.options import create_switch, with_settings
from trackbus.cli.page_options import AllowEdits, Linger, PageOptions
from trackbus.config.loader import Configuration, Values, load_configuration, load_settings
from trackbus.config.settings import DETECTION, HISTORY, KAFKA, METRICS, OUTPUT, PAGE, SOURCES, TRACKING
from trackbus.config.watcher import ConfigWatcher
from trackbus.topology import STAGES, TOPICS

app = typer.Typer(
    help="Track people across many cameras, in one process or over Kafka.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_PASS_THROUGH = {"allow_extra_args": True, "ignore_unknown_options": True}
_SCRIPT_DEMO_SECONDS = 30
_DEMO_REGIONS = {"lines": {"gate": [[0.5, 0.3], [0.5, 0.95]]}, "ground_zones": {"centre": [-2.5, -2.5, 2.5, 2.5]}}

Sources = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[NAME=]SOURCE",
        help="A video, a directory of clips or images, a MOTChallenge sequence, rtsp://, http://, webcam://0 or "
        "sim://SEED/VIEW.",
    ),
]
Role = StrEnum("Role", {role: role for role in STAGES})  # type: ignore[misc]
Topic = StrEnum("Topic", {topic: topic for topic in TOPICS})  # type: ignore[misc]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"trackbus {importlib.metadata.version('trackbus')}")
        raise typer.Exit


@app.callback()
def declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", metavar="", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
@with_settings(OUTPUT, SOURCES, DETECTION, TRACKING, HISTORY, "pixel_retention", "track_retention", PAGE, METRICS)
def run(
    flags: Values,
    config: Path | None,
    sources: Sources = None,
    serve: Annotated[
        bool, create_switch("--serve", help="Serve the console, a web page that shows the cameras.")
    ] = False,
    allow_edits: AllowEdits = False,
    linger: Linger = None,
) -> None:
    """Track people in videos or live cameras, in this process. Needs no Kafka broker."""
    watcher = ConfigWatcher(flags, config, sources or [])
    from trackbus.cli import run_command

    page = PageOptions(config, allow_edits, linger) if serve else None
    raise typer.Exit(run_command.run_pipeline(watcher.configuration, watcher, page))


@app.command()
@with_settings(OUTPUT, TRACKING, PAGE, METRICS)
def demo(
    flags: Values,
    config: Path | None,
    cameras: Annotated[int, typer.Option(min=1, max=64, help="The number of cameras.")] = 4,
    seconds: Annotated[
        float | None,
        typer.Option(
            min=0,
            help=f"How long to run; 0 runs until Ctrl-C. Default: 0 on a terminal, otherwise {_SCRIPT_DEMO_SECONDS}.",
        ),
    ] = None,
) -> None:
    """Track simulated cameras and show them in the console, a web page. Needs no video and no model.

    It takes the settings of a --config file, but not its cameras or its detector.
    """
    settings = load_settings({**flags, "detector": "recorded"}, config, defaults={"segmenter": "grabcut"})
    if seconds is None:
        seconds = 0 if sys.stdout.isatty() else _SCRIPT_DEMO_SECONDS
    sources = [f"view-{n + 1}=sim://7/{n}?people=10&width=800&live=true&seconds={seconds}" for n in range(cameras)]
    configs = parse_source_arguments(sources, [])
    if settings.identity:
        configs["view-1"] = CameraConfig.model_validate({"source": configs["view-1"].source, **_DEMO_REGIONS})
    configuration = Configuration(settings, configs)
    from trackbus.cli import run_command

    duration = f"It stops after {seconds:g} s; --seconds 0 runs until Ctrl-C." if seconds else "Ctrl-C stops it."
    print("The cameras are simulated, and so is their detector.", duration, flush=True)
    raise typer.Exit(run_command.run_pipeline(configuration, watcher=None, page=PageOptions(linger_seconds=0)))


@app.command()
@with_settings(SOURCES, DETECTION, TRACKING)
def calibrate(
    flags: Values,
    config: Path | None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where site.toml and ground.png are written.")],
    sources: Sources = None,
    seconds: Annotated[
        int | None,
        typer.Option(min=1, help="Seconds of video to use. Default: 300 if a source is live, otherwise 3600."),
    ] = None,
    max_time_offset: Annotated[
        int, typer.Option(min=0, max=120, help="The largest clock difference to search for, in seconds.")
    ] = 10,
) -> None:
    """Find the cameras' overlaps, homographies, clock offsets and travel times from people walking."""
    from trackbus.cli import calibrate_command

    options = calibrate_command.CalibrateOptions(out, seconds, max_time_offset)
    raise typer.Exit(calibrate_command.calibrate_cameras(flags, config, sources or [], options))


@app.command("eval")
def evaluate(
    suite: Annotated[Path, typer.Argument(help="A MOTChallenge sequence with gt/gt.txt, or a directory of them.")],
    results: Annotated[Path, typer.Argument(help="The --out of a run with --format mot.")],
    site: Annotated[
        bool, create_switch("--site", help="The sequences are cameras that share IDs: score global IDs.")
    ] = False,
    as_json: Annotated[bool, create_switch("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Score results against ground truth: HOTA, MOTA, MOTP and IDF1."""
    from trackbus import evaluation

    if site:
        rows = evaluation.score_site(suite, results)
    else:
        rows = evaluation.score_sequences(evaluation.find_sequences(suite), results)
    print(json.dumps(rows) if as_json else evaluation.format_table(rows))


@app.command()
@with_settings(KAFKA, SOURCES, METRICS)
def produce(flags: Values, config: Path | None, sources: Sources = None) -> None:
    """Read videos or live cameras, and publish their frames to Kafka."""
    watcher = ConfigWatcher(flags, config, sources or [])
    from trackbus.cli import kafka_commands

    raise typer.Exit(kafka_commands.produce_frames(watcher))


@app.command()
@with_settings(KAFKA, SOURCES, DETECTION, TRACKING, METRICS)
def worker(
    flags: Values,
    config: Path | None,
    roles: Annotated[
        list[Role],
        typer.Argument(
            metavar="ROLE",
            help="detect finds people, l1 tracks them from frame to frame, l2 corrects those tracks, "
            "identity assigns global IDs across cameras, and analytics counts at lines and in zones.",
        ),
    ],
) -> None:
    """Run one or more stages of the pipeline on Kafka. Start several workers of a role to share its cameras.

    A worker with both detect and l1 decodes video once instead of twice.
    """
    settings = load_settings(flags, config)
    from trackbus.cli import kafka_commands

    kafka_commands.run_workers({role.value for role in roles}, settings)


@app.command()
@with_settings(KAFKA, METRICS)
def tail(
    flags: Values,
    config: Path | None,
    topic: Annotated[Topic, typer.Option(help="The topic to print.")] = Topic("tracks"),  # noqa: B008
    camera: Annotated[str | None, typer.Option(help="Print only this camera's events.")] = None,
    from_start: Annotated[
        bool, create_switch("--from-start", help="Begin with the oldest event, not the next.")
    ] = False,
    count: Annotated[int | None, typer.Option(min=1, help="Stop after this many events.")] = None,
) -> None:
    """Print a Kafka topic as JSON Lines."""
    settings = load_settings(flags, config)
    from trackbus.cli import kafka_commands

    kafka_commands.print_topic(settings, topic.value, camera, from_start, count)


@app.command()
@with_settings("out", KAFKA, PAGE, METRICS)
def serve(flags: Values, config: Path | None, allow_edits: AllowEdits = False) -> None:
    """Serve the console of a Kafka deployment, with the history in --out."""
    settings = load_settings(flags, config)
    from trackbus.cli import kafka_commands

    kafka_commands.serve_live_view(settings, PageOptions(config, allow_edits))


@app.command()
@with_settings(KAFKA, SOURCES, DETECTION, TRACKING)
def doctor(flags: Values, config: Path | None, sources: Sources = None) -> None:
    """Check the configuration, the cameras, the broker, the models and the GPU, and say what to fix."""
    from trackbus.cli.doctor import run_checks

    raise typer.Exit(run_checks(load_configuration(flags, config, sources or [])))


@app.command()
@with_settings("out", "timezone", HISTORY, KAFKA, METRICS)
def history(flags: Values, config: Path | None) -> None:
    """Write the history of a Kafka deployment to history.db in --out."""
    settings = load_settings(flags, config)
    from trackbus.cli import kafka_commands

    kafka_commands.write_history(settings)


def run_history_command(context: typer.Context) -> None:
    """Lists `query` and `search` in --help. Their own parser takes all of their arguments."""
    from trackbus.cli import history_commands

    history_commands.run_command([str(context.info_name), *context.args])


for command_name, summary in COMMAND_SUMMARIES.items():
    app.command(command_name, help=summary, add_help_option=False, context_settings=_PASS_THROUGH)(run_history_command)


@app.command()
@with_settings("out", KAFKA)
def purge(
    flags: Values,
    config: Path | None,
    state: Annotated[
        bool, create_switch("--state", help="Delete the snapshots and the topics too. IDs start over.")
    ] = False,
    yes: Annotated[bool, create_switch("--yes", help="Do not ask for confirmation.")] = False,
) -> None:
    """Delete every event from Kafka, and the history in --out."""
    settings = load_settings(flags, config)
    from trackbus.cli import purge_command

    purge_command.purge_data(settings, deletes_state=state, is_confirmed=yes)


@app.command()
def schema() -> None:
    """Print the JSON Schema of the events."""
    from schemas.codec import build_json_schema

    print(json.dumps(build_json_schema(), indent=1))
