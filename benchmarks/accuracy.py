"""Accuracy on recorded detections: the default pipeline, its ID errors, ablations, and the other six trackers."""

import math
import tempfile
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from benchmarks.datasets import (
    SUITES,
    create_stages,
    evaluate_tracks,
    format_hota_idf1,
    load_detections,
    parse_arguments,
    print_header,
    print_row,
    read_frames,
    run_stages,
)
from benchmarks.subsampling import subsample_sequence
from consumers.config import L1Config, L2Config
from consumers.l1 import L1Processor
from consumers.l2 import L2Processor
from consumers.stage import CameraStage
from producers.sources.text_tables import read_table
from schemas.events import Detections, Event, Tracks
from trackbus import evaluation
from trackcore.kernels.geometry import compute_iou
from trackcore.l1.configs import BYTETRACKMASK, TRACKER_CONFIGS
from trackcore.l2.config import LinkerConfig
from trackcore.l2.linker import TrackletLinker
from trackcore.l2.window_tracker import match_by_overlap

type Suites = dict[str, list[Path]]

TUNING_SEQUENCES = (
    "MOT17-02",
    "MOT17-05",
    "MOT17-11",
    "MOT17-13",
    "MOT20-02",
    "PETS09",
    *(f"dancetrack{number:04}" for number in (4, 14, 26, 41, 63, 79, 97)),
)
SUBSAMPLED_FPS = (10, 5, 2)
MIN_MATCH_IOU = 0.5
ERROR_CAUSES = [f"{kind} {gap} 1 s" for kind in ("break", "swap") for gap in ("within", "after")]


@dataclass
class Ablation:
    """The fields to replace in L1's configuration, in L2's, and in each Detections event."""

    l1: dict[str, Any] = field(default_factory=dict)
    l2: dict[str, Any] = field(default_factory=dict)
    events: dict[str, Any] = field(default_factory=dict)


def replace_in_passes(**changes: Any) -> dict[str, Any]:
    return {"passes": [replace(association_pass, **changes) for association_pass in BYTETRACKMASK.passes]}


ABLATIONS = {
    "camera motion": Ablation(events={"motion": None}),
    "appearance": Ablation(events={"embeddings": b""}),
    "L1: camera shift and velocity from other boxes": Ablation(l1={"use_common_motion": False}),
    "L1: likelihood beside overlap": Ablation(l1={"likelihood_crossover_std": math.inf}),
    "L1: height as a cue": Ablation(l1=replace_in_passes(use_height_iou=False)),
    "L1: score as a cue": Ablation(l1=replace_in_passes(score_difference_cost=0.0)),
    "L1: noise follows the score; outliers down-weighted": Ablation(
        l1={"score_noise_gain": 0.0, "base_noise_scale": 1.4, "outlier_threshold": math.inf}
    ),
    "L1: noise adapts to the scene": Ablation(l1={"noise_adaptation_rate": 0.0}),
    "L1: no new track on a matched one": Ablation(l1={"max_new_track_iou": 1.0}),
    "L2: ambiguous matches reconsidered": Ablation(l2={"ambiguity_margin": -math.inf}),
    "L2: short tracks dropped": Ablation(l2={"min_track_duration": 0.0, "min_end_score": 0.0}),
    "L2: gaps filled": Ablation(l2={"max_fill_seconds": 0.0}),
    "L2: boxes smoothed": Ablation(l2={"centre_smoothing_seconds": 0.0, "size_smoothing_seconds": 0.0}),
}


class AblatedL2Processor(L2Processor):
    def __init__(self, linker_config: LinkerConfig) -> None:
        super().__init__(L2Config(reports_tracklets=False))
        self._linker_config = linker_config

    def create_refiner(self, config: L2Config, fps: float, first_id: int) -> TrackletLinker:
        return TrackletLinker(self._linker_config, fps, first_id)


@cache
def run_default_pipeline(sequence: Path) -> dict[str, list[Event]]:
    """Return the output of "l1" and of "l2", with mask recovery if the sequence has a video."""
    has_video = (sequence / "video.mp4").exists()
    l1_events = list(run_stages(read_frames(sequence), *create_stages("detect", "l1", pixels=has_video)))
    return {"l1": l1_events, "l2": list(run_stages(l1_events, *create_stages("l2")))}


def measure_ablation(sequence: Path, ablation: Ablation) -> evaluation.MetricCounts:
    events = (
        msgspec.structs.replace(event, **ablation.events) if isinstance(event, Detections) else event
        for event in load_detections(sequence)
    )
    l1_stage = CameraStage(L1Processor(L1Config(), replace(BYTETRACKMASK, **ablation.l1), lambda: None))
    l2_stage = CameraStage(AblatedL2Processor(LinkerConfig(**ablation.l2)))
    return evaluate_tracks(sequence, run_stages(events, l1_stage, l2_stage))


def count_id_errors(sequence: Path, events: list[Event]) -> Counter[str]:
    """Count the ID changes of ground-truth objects: a swap takes an ID that was used before, and a break a new one."""
    truth = read_table(sequence / "gt/gt.txt", 7)
    truth = truth[truth[:, 6] > 0]
    counts = Counter[str]()
    last_match_by_object: dict[float, tuple[int, float]] = {}
    used_ids: set[int] = set()
    for frame in (event for event in events if isinstance(event, Tracks) and event.ids):
        rows = truth[truth[:, 0] == frame.frame_number]
        boxes = np.hstack([rows[:, 2:4], rows[:, 2:4] + rows[:, 4:6]])
        matches = match_by_overlap(boxes.astype(np.float32), np.array(frame.boxes, np.float32))
        for object_id, box, match in zip(rows[:, 1], boxes.tolist(), matches, strict=True):
            if match < 0 or compute_iou(tuple(box), tuple(frame.boxes[match])) < MIN_MATCH_IOU:
                continue
            track_id = frame.ids[match]
            last_id, last_time = last_match_by_object.get(object_id, (track_id, 0))
            if track_id != last_id:
                kind = "swap" if track_id in used_ids else "break"
                gap = "after" if frame.time - last_time > 1 else "within"
                counts[f"{kind} {gap} 1 s"] += 1
            last_match_by_object[object_id] = (track_id, frame.time)
            used_ids.add(track_id)
    return counts


def print_headline(suites: Suites) -> None:
    print_header("Suite", "`--l2 off`", "Final", "Final, tuned on", "Final, checked on", "MOTA", "ID switches")
    for name, sequences in suites.items():
        l1_results = [evaluate_tracks(sequence, run_default_pipeline(sequence)["l1"]) for sequence in sequences]
        results = {
            sequence.name: evaluate_tracks(sequence, run_default_pipeline(sequence)["l2"]) for sequence in sequences
        }
        tuning_results = [result for key, result in results.items() if key.startswith(TUNING_SEQUENCES)]
        held_out_results = [result for key, result in results.items() if not key.startswith(TUNING_SEQUENCES)]
        split_cells = [format_hota_idf1(split) if split else "-" for split in (tuning_results, held_out_results)]
        total = evaluation.combine_results([*results.values()])
        print_row(
            name,
            format_hota_idf1(l1_results),
            format_hota_idf1([*results.values()]),
            *split_cells,
            total["MOTA"],
            total["IDSW"],
        )

    print_header("ID changes, L1 → final", *ERROR_CAUSES)
    for name, sequences in suites.items():
        l1_counts = Counter[str]()
        l2_counts = Counter[str]()
        for sequence in sequences:
            l1_counts += count_id_errors(sequence, run_default_pipeline(sequence)["l1"])
            l2_counts += count_id_errors(sequence, run_default_pipeline(sequence)["l2"])
        print_row(name, *(f"{l1_counts[cause]} → {l2_counts[cause]}" for cause in ERROR_CAUSES))


def print_ablations(suites: Suites) -> None:
    def score_suites(ablation: Ablation) -> np.ndarray:
        """Return (HOTA, IDF1) for each suite."""
        totals = [
            evaluation.combine_results([measure_ablation(sequence, ablation) for sequence in sequences])
            for sequences in suites.values()
        ]
        return np.array([(total["HOTA"], total["IDF1"]) for total in totals])

    print_header("Gain from a component", *suites)
    baseline = score_suites(Ablation())
    for name, ablation in ABLATIONS.items():
        print_row(name, *(f"{hota:+.1f} / {idf1:+.1f}" for hota, idf1 in baseline - score_suites(ablation)))


def print_trackers(suites: Suites) -> None:
    def measure_tracker(name: str, sequence: Path) -> evaluation.MetricCounts:
        stages = create_stages("l1", tracker=name, rescue="off")
        return evaluate_tracks(sequence, run_stages(load_detections(sequence), *stages))

    print_header("Tracker, `--l2 off --rescue off`", *suites)
    hota_by_tracker = {}
    for name in TRACKER_CONFIGS:
        suite_results = [[measure_tracker(name, sequence) for sequence in suite] for suite in suites.values()]
        hota_by_tracker[name] = np.array([evaluation.combine_results(results)["HOTA"] for results in suite_results])
        print_row(name, *map(format_hota_idf1, suite_results))
    default_hota = hota_by_tracker.pop("bytetrackmask")
    margins = default_hota - np.max([*hota_by_tracker.values()], axis=0)
    print_row("HOTA of the default over the best other", *(f"{margin:+.1f}" for margin in margins))


def create_suites(data_directory: Path, output_directory: Path) -> Suites:
    """Return the suites at their own frame rates, and copies at the lower ones, written to `output_directory`."""
    suites = {}
    for name in (*SUITES, "crowd"):
        suites[name] = evaluation.find_sequences(data_directory / name)
        for fps in SUBSAMPLED_FPS:
            suite_directory = output_directory / f"{name}-{fps}"
            suites[f"{name} at {fps} fps"] = [subsample_sequence(path, suite_directory, fps) for path in suites[name]]
    return suites


TABLES = {"headline": print_headline, "ideas": print_ablations, "trackers": print_trackers}

if __name__ == "__main__":
    options = parse_arguments(__doc__, TABLES)
    with tempfile.TemporaryDirectory() as temporary_directory:
        all_suites = create_suites(options.data, Path(temporary_directory))
        for table_name in options.only or TABLES:
            TABLES[table_name](all_suites)
