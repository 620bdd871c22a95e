"""Speed and accuracy on a GPU, with the default models: see docs/gpu.md."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.datasets import find_video_sequences, print_header, print_row
from consumers.config import DetectConfig
from producers.simulation.source import Simulator
from trackbus import evaluation
from trackcore.arrays import Array
from trackcore.masks.detection_masks import segment_detections
from trackcore.masks.mask import Mask
from trackcore.models import registry
from trackcore.models.sam_video import SamVideoPropagator
from trackcore.vision.embeddings import NO_INSTANCE_MAP, STRIPE_FEATURES

CHECKOUT = Path(__file__).resolve().parents[1]
PERSON_COUNT = 10
DETECTIONS = np.float32([[150 * index + 50, 400, 150 * index + 170, 760, 0.9, 1] for index in range(PERSON_COUNT)])
WARMUP_CALL_COUNT = 5
TIMED_CALL_COUNT = 15


def measure_milliseconds(function: Callable[[], object]) -> float:
    """Return the median duration. `function` must wait for its results to reach the CPU."""
    durations = []
    for _ in range(WARMUP_CALL_COUNT + TIMED_CALL_COUNT):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return 1000 * float(np.median(durations[WARMUP_CALL_COUNT:]))


def benchmark_detection(model: str, runtime: str, images: list[Array]) -> None:
    detector = registry.load_detector(model, DetectConfig.input_size, None, runtime)
    processor = transformers.AutoImageProcessor.from_pretrained(model)
    model = transformers.AutoModelForObjectDetection.from_pretrained(model).eval().cuda()
    width, height = detector.get_input_size(*images[0].shape[1::-1])

    @torch.inference_mode()
    def run_baseline() -> torch.Tensor:
        inputs = processor(images[0], size={"height": height, "width": width}, return_tensors="pt").to("cuda")
        return processor.post_process_object_detection(model(**inputs), 0, [images[0].shape[:2]])[0]["boxes"].cpu()

    print_row("DETR in transformers, one image", measure_milliseconds(run_baseline))
    print_row("DETR, one image", measure_milliseconds(lambda: detector.detect(images[:1], [[1]])))
    print_row("DETR, a batch of 16", measure_milliseconds(lambda: detector.detect(images[:16], [[1]] * 16)) / 16)


def benchmark_segmentation(model: str, runtime: str, image: Array) -> None:
    segmenter = registry.load_segmenter(model, runtime)

    def segment_people() -> None:
        # A new view is a new object, so the segmenter cannot reuse its last encoding.
        segment_detections(segmenter, image.view(), DETECTIONS, include_isolated=True)

    def segment_lost_track() -> None:
        boxes = [tuple(box) for box in DETECTIONS[:3, :4].tolist()]
        segmenter.encode_image(image.view(), boxes[1]).segment_boxes(boxes)

    print_row("SAM 2.1 tiny, a lost track with two neighbours", measure_milliseconds(segment_lost_track))
    print_row(f"SAM 2.1 tiny, masks of {PERSON_COUNT}", measure_milliseconds(segment_people))


def benchmark_propagation(model: str, image: Array) -> None:
    propagator = SamVideoPropagator(model)
    mask = Mask.from_array(np.ones((360, 120), bool), left=50, top=400)
    state = None

    def propagate_mask() -> None:
        nonlocal state
        _, state = propagator.propagate_mask(mask, image, image, state)

    print_row("SAM 2.1 tiny, propagating one mask", measure_milliseconds(propagate_mask))


def benchmark_embedding(model: str, runtime: str, image: Array) -> None:
    extractor = registry.load_embedding_extractor(model, runtime)
    milliseconds = measure_milliseconds(lambda: extractor.extract_embeddings(image, DETECTIONS, NO_INSTANCE_MAP))
    print_row(f"ResNet-18, embeddings of {PERSON_COUNT}", milliseconds)


def print_models_table(options: argparse.Namespace) -> None:
    images = [np.asarray(frame.image) for frame in Simulator("a", "sim://1/0?width=1920&seconds=1").read_frames()]
    print_header(torch.cuda.get_device_name(), "ms a 1080p image")
    benchmark_detection(registry.DEFAULT_DETECTOR, options.runtime, images)
    benchmark_segmentation(registry.DEFAULT_SEGMENTER, options.runtime, images[0])
    benchmark_propagation(registry.DEFAULT_SEGMENTER, images[0])
    benchmark_embedding(STRIPE_FEATURES, options.runtime, images[0])


def run_trackbus(checkout: Path, arguments: list[object], output_directory: Path | str, **variables: str) -> float:
    """Return the frames per second of `trackbus run` according to its summary, which excludes start-up."""
    command = [sys.executable, "-m", "trackbus", "run", *map(str, arguments), "--out", str(output_directory)]
    summary = subprocess.check_output(command, cwd=checkout, env=os.environ | variables, text=True)
    return float(re.findall(r"([\d.]+) frames/s", summary.replace(",", ""))[0])


def print_cameras_table(options: argparse.Namespace) -> None:
    paths = [path.resolve() for path in sorted(options.data.glob("mot17/*/video.mp4"))]
    sources = [f"camera-{index}={paths[index % len(paths)]}" for index in range(options.cameras)]
    print_header(f"{options.cameras} cameras at 1080p, frames/s", "Baseline", "This checkout", "Ratio")
    for flags in ("--detect-every 1 --format jsonl", "--format jsonl"):
        frame_rates = []
        for checkout, runtime in ((options.baseline, "auto"), (CHECKOUT, options.runtime)):
            arguments = [*sources, *flags.split(), "--runtime", runtime]
            with tempfile.TemporaryDirectory() as output_directory:
                frame_rates.append(run_trackbus(checkout, arguments, output_directory))
        print_row(f"`{flags}`", *frame_rates, frame_rates[1] / frame_rates[0])


def print_accuracy_table(options: argparse.Namespace) -> None:
    sequences = [sequence.resolve() for sequence in find_video_sequences(options.data)]
    print_header(f"{len(sequences)} videos", "HOTA", "IDF1", "MOTA")
    for label, flags, variables in (
        ("GPU, float16", ["--runtime", options.runtime], {}),
        ("CPU, int8", [], {"CUDA_VISIBLE_DEVICES": ""}),
        ("CPU, float32", ["--runtime", "onnx"], {"CUDA_VISIBLE_DEVICES": ""}),
    ):
        with tempfile.TemporaryDirectory() as output_directory:
            run_trackbus(CHECKOUT, [*sequences, "--format", "mot", *flags], output_directory, **variables)
            scores = evaluation.score_sequences(sequences, Path(output_directory))["all"]
        print_row(label, scores["HOTA"], scores["IDF1"], scores["MOTA"])


TABLES = {"models": print_models_table, "cameras": print_cameras_table, "accuracy": print_accuracy_table}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that holds the suites")
    parser.add_argument("baseline", type=Path, help="a checkout of the version to compare with")
    parser.add_argument("--cameras", type=int, default=9, help="the number of cameras")
    parser.add_argument("--runtime", default="auto", help="this checkout's --runtime on the GPU")
    parser.add_argument("--only", action="append", choices=list(TABLES), help="print only this table; repeatable")
    parsed_options = parser.parse_args()
    for table_name in parsed_options.only or TABLES:
        TABLES[table_name](parsed_options)
