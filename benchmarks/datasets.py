"""Runs stages over MOTChallenge directories, and prints Markdown tables."""

import argparse
import logging
import tempfile
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from consumers.sinks.mot import format_mot_rows
from consumers.stage import Stage
from producers.config import CameraConfig
from producers.multiplexer import SourceConfig, SourceMultiplexer
from schemas.events import Event, Tracks
from trackbus import evaluation
from trackbus.config.resolution import resolve_config
from trackbus.config.settings import Settings
from trackbus.factory import create_stage

SUITES = ("mot17", "mot15", "dance", "mot20")


def parse_arguments(
    description: str | None, table_names: Iterable[str] = (), *, has_release: bool = False
) -> argparse.Namespace:
    logging.disable(logging.WARNING)
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the directory that holds the suites")
    parser.add_argument("--only", action="append", choices=list(table_names), help="print only this table; repeatable")
    if has_release:
        parser.add_argument("--release", type=Path, help="a checkout of an earlier release, to measure beside this one")
    return parser.parse_args()


def find_video_sequences(data_directory: Path) -> list[Path]:
    return sorted(path.parent for path in data_directory.glob("*/*/video.mp4"))


def read_frames(source: Path | str, recorded: bool = True) -> Iterator[Event]:
    multiplexer = SourceMultiplexer(
        {Path(source).name: CameraConfig(source=str(source))}, SourceConfig(recorded=recorded)
    )
    while not multiplexer.is_done:
        yield from multiplexer.poll_events(8, 0)


def run_stages(events: Iterable[Event], *stages: Stage) -> Iterator[Event]:
    for event in events:
        batch = [event]
        for stage in stages:
            batch = stage.process(batch)
        yield from batch


def create_stages(*roles: str, pixels: bool = True, **overrides: Any) -> list[Stage]:
    settings = Settings(**{"detector": "recorded", "identity": False} | overrides)
    config = resolve_config(settings, has_images=pixels, has_analytics="analytics" in roles)
    return [create_stage(role, config) for role in roles]


@cache
def load_detections(sequence: Path) -> list[Event]:
    """Returns the recorded detections with embeddings and camera motion, and without images."""
    return list(run_stages(read_frames(sequence), *create_stages("detect", rescue="off")))


def evaluate_tracks(sequence: Path, events: Iterable[Event]) -> list[Any]:
    with tempfile.TemporaryDirectory() as output_directory:
        rows = b"".join(format_mot_rows(event, event.ids) for event in events if isinstance(event, Tracks))
        (Path(output_directory) / f"{sequence.name}.txt").write_bytes(rows)
        return evaluation.measure_sequence(sequence, Path(output_directory))


def format_hota_idf1(results: list[list[Any]]) -> str:
    scores = evaluation.combine_results(results)
    return f"{scores['HOTA']:.1f} / {scores['IDF1']:.1f}"


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print("|---" * len(names) + "|")


def print_row(*cells: object) -> None:
    texts = [f"{cell:,.1f}" if isinstance(cell, float) else str(cell) for cell in cells]
    print(f"| {' | '.join(texts)} |", flush=True)
