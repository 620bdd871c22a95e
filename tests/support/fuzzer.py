"""Sends well-formed events with extreme values, and damaged snapshots, to every stage.

    python -m tests.support.fuzzer --rounds 2000 --seed 1

It runs with numba's bounds checks, and under limits on time and memory. A stage must not hang, crash or report an
internal error, and the healthy camera beside the fuzzed one must get the output of an undisturbed run.
"""

import argparse
import contextlib
import faulthandler
import logging
import os
import random
import resource
import sys

import msgpack
import msgspec
import numpy as np

from producers.config import CameraConfig
from schemas.codec import InvalidEventError, decode, encode
from schemas.events import CameraProgress, CameraStatus, DeadLetter, IdleTick, get_partition_key
from schemas.snapshots import Snapshot, decode_snapshot, encode_snapshot
from tests.support.local_reference import COUNTING_REGIONS
from tests.support.scenes import create_stages, read_jpeg_frames
from trackbus.topology import STAGES
from trackcore.errors import SnapshotError

EVENT_TIMEOUT_SECONDS = 120  # the first call of a kernel compiles it
MAX_DATA_BYTES = 3 << 30
SETTINGS_VARIANTS = [
    {},
    {"detect_every": "auto"},
    {"tracker": "deepocsort", "l2": "window"},
    {"tracker": "strongsort", "l2": "off", "masks": "all"},
]
EXTREME_INTEGERS = [-(2**63), -(2**31), -1, 0, 1, 2, 8192, 10_001, 2**31 - 1, 2**31, 2**53, 2**62, 2**63 - 1]
EXTREME_FLOATS = [0.0, -1.0, 5e-324, 1e-30, 1e-3, 1.0, 1e3, 999_999.0, -999_999.0, 1e8, 1e12, -1e12, 1e30, 1e308]
EXTREME_FLOATS += [float("nan"), float("inf"), float("-inf")]
ROLES = tuple(STAGES)
ROUTING_FIELDS = ("type", "version", "camera", "site")


def mutate_value(value, rng):
    """A value of the same type with one part, at any depth, made extreme."""
    match value:
        case bool():
            return not value
        case int():
            return rng.choice(EXTREME_INTEGERS)
        case float():
            return rng.choice(EXTREME_FLOATS)
        case str():
            return rng.choice(["", "x" * 200, value[::-1], "started", "ended", "carried", "filled", "idle"])
        case bytes():
            return mutate_bytes(value, rng)
        case list() if value:
            return mutate_list(value, rng)
        case dict() if keys := [key for key in value if key not in ROUTING_FIELDS]:
            key = rng.choice(keys)
            return value | {key: mutate_value(value[key], rng)}
    extreme_rows = [[rng.choice(EXTREME_FLOATS) for _ in range(length)] for length in (2, 6, 9)]
    return rng.choice([*extreme_rows, [extreme_rows[:1] * 3], b"", value])


def mutate_list(items, rng):
    index = rng.randrange(len(items))
    match rng.randrange(8):
        case 0:
            return []
        case 1:
            return items * rng.choice([2, 50])
        case 2:
            return [mutate_value(item, rng) for item in items]
    return [*items[:index], mutate_value(items[index], rng), *items[index + 1 :]]


def mutate_bytes(data, rng):
    match rng.randrange(8):
        case 0:
            return data[: rng.randrange(len(data) + 1)]
        case 1:
            return data * rng.choice([2, 100])
        case 2:
            return rng.randbytes(len(data))
        case 3:
            return bytes(len(data))
    dtype = np.dtype(rng.choice(["<f4", "<f4", "<f8", "<i4"]))
    array = np.frombuffer(data, dtype, len(data) // dtype.itemsize).copy()
    extremes = EXTREME_FLOATS if dtype.kind == "f" else [-(2**31), -1, 0, 1, 1000, 2**31 - 1]
    with np.errstate(all="ignore"):
        for _ in range(rng.randint(1, 4) if len(array) else 0):
            array[rng.randrange(len(array))] = rng.choice(extremes)
    return array.tobytes() + data[array.nbytes :]


def mutate_event(data, rng):
    """The original if no well-formed mutation is found."""
    for _ in range(20):
        fields = msgpack.unpackb(data, strict_map_key=False)
        for _ in range(rng.randint(1, 3)):
            fields = mutate_value(fields, rng)
        with contextlib.suppress(InvalidEventError):
            return decode(msgpack.packb(fields))
    return decode(data)


def record_inputs(settings):
    """By role, the encoded input of an undisturbed run. Each camera is a site of its own, with the same name."""
    camera_keys = {"travel": {"other": (1, 9)}, **COUNTING_REGIONS}
    cameras = {
        name: CameraConfig(source=f"sim://3/{view}?seconds=6&fps=5&width=256", site=name, **camera_keys)
        for view, name in enumerate(["healthy", "fuzzed"])
    }
    events = read_jpeg_frames(cameras)
    stream = next(event.stream for event in events if event.camera == "fuzzed")
    events.insert(31, IdleTick(camera="fuzzed", stream=stream, frame_number=16, time=4.0))
    inputs = {}
    for stage in create_stages(*ROLES, **settings):
        events.insert(0, CameraStatus(site="fuzzed", time=0.0, cameras=[CameraProgress("fuzzed", "active", False)]))
        final_progress = CameraProgress("fuzzed", "drained", live=False, stream=stream, time=6.0)
        events.append(CameraStatus(site="fuzzed", time=1.0, cameras=[final_progress]))  # so that identity flushes
        inputs[stage.name] = [encode(event) for event in events if isinstance(event, STAGES[stage.name].input_types)]
        events = stage.process([decode(data) for data in inputs[stage.name]])
    return inputs


def process_events(stage, events):
    outputs = []
    for event in events:
        faulthandler.dump_traceback_later(EVENT_TIMEOUT_SECONDS, exit=True)
        outputs += stage.process([event])
    faulthandler.cancel_dump_traceback_later()
    return outputs


def run_chain(stages, events):
    """Returns every stage's encoded output for the healthy camera. Each output must be a valid event."""
    healthy_outputs = []
    for stage in stages:
        events = [event for event in events if isinstance(event, STAGES[stage.name].input_types)]
        half_count = len(events) // 2
        outputs = process_events(stage, events[:half_count])
        for key in list(stage.store.get_keys()):
            if key != "healthy":
                stage.store.restore(key, decode_snapshot(encode_snapshot(stage.store.snapshot(key)), Snapshot))
        outputs += process_events(stage, events[half_count:])
        events = [decode(encode(event)) for event in outputs]
        for event in events:
            assert not (isinstance(event, DeadLetter) and "internal error" in event.reason), event.reason
        healthy_outputs += [encode(event) for event in events if get_partition_key(event) == "healthy"]
    return healthy_outputs


def fuzz_events(role, settings, inputs, rng):
    """The fuzzed output goes on through the later stages. Returns the healthy camera's output."""
    mutation_ratio = rng.choice([0.05, 0.3, 1.0])
    events = []
    for data in inputs:
        event = decode(data)
        is_mutated = get_partition_key(event) == "fuzzed" and rng.random() < mutation_ratio
        events.append(mutate_event(data, rng) if is_mutated else event)
    return run_chain(create_stages(*ROLES[ROLES.index(role) :], **settings), events)


def fuzz_snapshot(role, settings, inputs, rng):
    """Even with a checksum that fits, a damaged snapshot is refused, or compiled code stays inside its arrays."""
    (stage,) = create_stages(role, **settings)
    events = [event for event in map(decode, inputs) if get_partition_key(event) == "fuzzed"]
    half_count = len(events) // 2
    stage.process(events[:half_count])
    body = msgpack.unpackb(encode_snapshot(stage.store.snapshot("fuzzed")), strict_map_key=False)["body"]
    body["state"] = mutate_value(body["state"], rng)
    try:
        stage.store.restore("fuzzed", decode_snapshot(encode_snapshot(msgspec.Raw(msgpack.packb(body))), Snapshot))
    except InvalidEventError, SnapshotError:
        return
    for event in process_events(stage, events[half_count:]):
        assert "out of bounds" not in getattr(event, "reason", ""), event.reason


def run_rounds(seed, round_numbers):
    """Returns the number of rounds that failed."""
    inputs_by_variant = [record_inputs(settings) for settings in SETTINGS_VARIANTS]
    expected_outputs = {}
    failure_count = 0
    for round_number in round_numbers:
        rng = random.Random(f"{seed}/{round_number}")
        variant_index = rng.randrange(len(SETTINGS_VARIANTS))
        role = rng.choice(ROLES)
        settings = SETTINGS_VARIANTS[variant_index]
        inputs = inputs_by_variant[variant_index][role]
        if (variant_index, role) not in expected_outputs:
            stages = create_stages(*ROLES[ROLES.index(role) :], **settings)
            expected_outputs[variant_index, role] = run_chain(stages, [decode(data) for data in inputs])
        try:
            assert fuzz_events(role, settings, inputs, rng) == expected_outputs[variant_index, role] != []
            fuzz_snapshot(role, settings, inputs, rng)
        except Exception as error:
            failure_count += 1
            print(f"--seed {seed} --first-round {round_number}: {role} {settings}: {error!r}", flush=True)
    return failure_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=2000)
    parser.add_argument("--first-round", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="show the stages' warnings and tracebacks")
    arguments = parser.parse_args()
    if os.environ.get("NUMBA_BOUNDSCHECK") != "1":
        import tests.conftest  # noqa: F401  (it sets NUMBA_CACHE_DIR)

        # numba reads these as it is imported, and its cache does not record whether bounds were checked.
        variables = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": f"{os.environ['NUMBA_CACHE_DIR']}-boundscheck"}
        os.execve(sys.executable, sys.orig_argv, os.environ | variables)
    if not arguments.verbose:
        logging.disable(logging.ERROR)
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_DATA_BYTES, MAX_DATA_BYTES))
    failure_count = run_rounds(arguments.seed, range(arguments.first_round, arguments.first_round + arguments.rounds))
    print(f"{failure_count} of {arguments.rounds} rounds failed")
    sys.exit(1 if failure_count else 0)


if __name__ == "__main__":
    main()
