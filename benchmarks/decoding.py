"""Decodes files with PyAV alone. The arguments are FFmpeg's thread type, NONE or AUTO, and the paths."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av


def time_decoding(paths: list[Path], thread_type: str) -> tuple[int, float]:
    """Return the frame count and the seconds to decode every file on a thread of its own, with no conversion to RGB."""

    def count_frames(path: Path) -> int:
        with av.open(path) as video:
            video.streams.video[0].codec_context.thread_type = thread_type
            return sum(1 for _ in video.decode(video=0))

    start_time = time.perf_counter()
    with ThreadPoolExecutor(len(paths)) as executor:
        frame_count = sum(executor.map(count_frames, paths))
    return frame_count, time.perf_counter() - start_time


def main() -> None:
    frame_count, seconds = time_decoding([Path(argument) for argument in sys.argv[2:]], sys.argv[1])
    print(f"{frame_count} frames ({frame_count / seconds} frames/s)")


if __name__ == "__main__":
    main()
