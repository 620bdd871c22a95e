"""The effect of masks on the sequences with video. The tables `recovery` and `settings` need --only, and omit L2."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from benchmarks.ablations import MasklessRecovery, remove_matching_detections, sample_dropout_bursts
from benchmarks.datasets import (
    create_stages,
    evaluate_tracks,
    find_video_sequences,
    format_hota_idf1,
    load_detections,
    parse_arguments,
    print_header,
    print_row,
    read_frames,
    run_stages,
)
from consumers.config import L1Config
from consumers.conversion import decode_rows
from consumers.l1 import L1Processor
from consumers.stage import CameraStage, Stage
from schemas.events import Detections, Event, Frame
from schemas.image import FrameImage
from trackbus import evaluation
from trackbus.evaluation import MetricCounts
from trackcore.l1.configs import BYTETRACKMASK
from trackcore.models.registry import DEFAULT_DETECTOR

DEFAULT_TABLE_SETTINGS: dict[str, dict[str, Any]] = {
    "No masks: `--rescue off`": {"rescue": "off"},
    "Box fitting alone: `--segmenter off`": {"segmenter": "off"},
    "Default": {},
}
SUBSET_NAMES = ("TUD-Stadtmitte", "MOT17-09")
METRIC_NAMES = ("MOTA", "IDF1", "FP", "FN")
SETTINGS_BY_LABEL: dict[str, dict[str, Any]] = {
    "`--rescue off`": {"rescue": "off"},
    "default: flow, box, shift": {},
    "`--rescue sam2`": {"rescue": "sam2"},
    "`--prompt grid`": {"prompt": "grid"},
    "`--placement recentre`": {"placement": "recentre"},
    "`--placement surround`": {"placement": "surround"},
    "`--tracker bytetrack`": {"tracker": "bytetrack"},
    "`--preset bytetrackmask`": {"tracker": "bytetrack", "rescue": "flow", "prompt": "grid", "preset": "bytetrackmask"},
}

type DetectionLoader = Callable[[Path], list[Event]]


@cache
def load_detections_with_bursts(sequence: Path) -> list[Event]:
    removed_boxes_by_frame = sample_dropout_bursts(sequence)

    def read_degraded_frames() -> Iterator[Event]:
        for event in read_frames(sequence):
            if isinstance(event, Frame) and event.frame_number in removed_boxes_by_frame:
                detections = decode_rows(event.recorded or b"")
                removed_boxes = removed_boxes_by_frame[event.frame_number]
                event.recorded = remove_matching_detections(detections, removed_boxes).tobytes()
            yield event

    return list(run_stages(read_degraded_frames(), *create_stages("detect", rescue="off")))


def _replace_image(event: Event, image: FrameImage | None) -> Event:
    return msgspec.structs.replace(event, image=image) if isinstance(event, Detections) else event


def evaluate_stage(sequences: list[Path], load_detections: DetectionLoader, stage: Stage) -> list[object]:
    """Return the values of METRIC_NAMES, then the stage's milliseconds per frame."""
    sequence_results = []
    durations = []
    for sequence in sequences:
        outputs = []
        for event, frame in zip(load_detections(sequence), read_frames(sequence), strict=True):
            image = frame.image if isinstance(frame, Frame) else None
            start_time = time.perf_counter()
            outputs += stage.process([_replace_image(event, image)])
            durations.append(time.perf_counter() - start_time)
        sequence_results.append(evaluate_tracks(sequence, outputs))
    metrics = evaluation.combine_results(sequence_results)
    milliseconds_per_frame = 1000 * sum(durations) / len(durations)
    return [f"{metrics['MOTA']:.2f}", f"{metrics['IDF1']:.2f}", metrics["FP"], metrics["FN"], milliseconds_per_frame]


def create_maskless_stage(*, use_flow: bool) -> Stage:
    return CameraStage(L1Processor(L1Config(), BYTETRACKMASK, lambda: MasklessRecovery(use_flow=use_flow)))


def print_recovery_table(sequences: list[Path]) -> None:
    print_header("Detections", "Mask recovery", *METRIC_NAMES, "ms a frame")
    loaders = {"recorded": load_detections, "bursts": load_detections_with_bursts}
    for detections_label, load_events in loaders.items():
        stages = {"off": create_stages("l1", rescue="off")[0], "default": create_stages("l1")[0]}
        if load_events is load_detections_with_bursts:
            stages["Kalman coasting"] = create_maskless_stage(use_flow=False)
            stages["flow without a mask"] = create_maskless_stage(use_flow=True)
        for stage_label, stage in stages.items():
            print_row(detections_label, stage_label, *evaluate_stage(sequences, load_events, stage))


def print_settings_table(sequences: list[Path]) -> None:
    subset = [sequence for sequence in sequences if sequence.name in SUBSET_NAMES]
    print_header("With bursts", *METRIC_NAMES, "ms a frame")
    for label, settings in SETTINGS_BY_LABEL.items():
        print_row(label, *evaluate_stage(subset, load_detections_with_bursts, *create_stages("l1", **settings)))


def print_default_table(sequences: list[Path]) -> None:
    """Print HOTA / IDF1 with the default detector, which runs once for all of DEFAULT_TABLE_SETTINGS."""
    (detect_stage,) = create_stages("detect", detector=DEFAULT_DETECTOR)
    stages_by_label = {
        label: create_stages("l1", "l2", detector=DEFAULT_DETECTOR, **settings)
        for label, settings in DEFAULT_TABLE_SETTINGS.items()
    }
    l1_results: dict[str, list[MetricCounts]] = defaultdict(list)
    final_results: dict[str, list[MetricCounts]] = defaultdict(list)
    print_header("HOTA / IDF1", *stages_by_label)
    for sequence in sequences:
        l1_events: dict[str, list[Event]] = defaultdict(list)
        for event in run_stages(read_frames(sequence, recorded=False), detect_stage):
            for label, (l1_stage, _) in stages_by_label.items():
                l1_events[label] += l1_stage.process([event])
        for label, (_, l2_stage) in stages_by_label.items():
            l1_results[label].append(evaluate_tracks(sequence, l1_events[label]))
            final_results[label].append(evaluate_tracks(sequence, run_stages(l1_events[label], l2_stage)))
        print_row(sequence.name, *(format_hota_idf1(results[-1:]) for results in final_results.values()))
    print_row("All", *map(format_hota_idf1, final_results.values()))
    print_row("All, before L2", *map(format_hota_idf1, l1_results.values()))


TABLES = {"default": print_default_table, "recovery": print_recovery_table, "settings": print_settings_table}

if __name__ == "__main__":
    options = parse_arguments(__doc__, TABLES)
    for table_name in options.only or ["default"]:
        TABLES[table_name](find_video_sequences(options.data))
