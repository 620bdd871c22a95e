"""Small inputs with known answers, and stages to run them through."""

import av
import numpy as np

from producers.config import CameraConfig
from producers.multiplexer import SourceConfig, SourceMultiplexer
from producers.simulation.source import Simulator
from schemas.codec import decode, encode
from schemas.events import Detections, Tracks
from trackbus.config.resolution import resolve_config
from trackbus.config.settings import Settings
from trackbus.factory import create_stage
from trackbus.runners.local import Pipeline


def read_frames(sources, **source_config):
    """All events of `sources`, which maps camera names to a path, a URL or a CameraConfig."""
    cameras = {
        name: source if isinstance(source, CameraConfig) else CameraConfig(source=str(source))
        for name, source in sources.items()
    }
    multiplexer = SourceMultiplexer(cameras, SourceConfig(**{"recorded": True} | source_config))
    events = []
    while not multiplexer.is_done:
        events += multiplexer.poll_events(100, 0)
    return events


def read_jpeg_frames(sources, **source_config):
    """With the JPEG bytes that a producer would send."""
    return [decode(encode(event)) for event in read_frames(sources, quality=85, **source_config)]


def create_stages(*roles, **settings):
    """Stages that need no model, unless `settings` name one."""
    resolved = Settings(**{"detector": "recorded", "segmenter": "grabcut"} | settings)
    config = resolve_config(resolved, has_analytics="analytics" in roles)
    return [create_stage(role, config) for role in roles]


def run_stages(events, *stages):
    """The last stage's output, through the local runner."""
    return Pipeline(stages).process(events)


def select_tracks(events):
    return [event for event in events if isinstance(event, Tracks)]


def make_moving_box(frame_index, lane=0, score=0.9, speed=3):
    """A 40x100 detection that moves right by `speed` pixels a frame. Lanes do not overlap."""
    left = 20 + speed * frame_index
    top = 20 + 150 * lane
    return [left, top, left + 40, top + 100, score]


def make_detections_event(frame_number, boxes, **fields):
    rows = np.array([[*box, 0][:6] for box in boxes], "<f4").tobytes()
    header = {"camera": "a", "stream": 1, "time": (frame_number - 1) / 30, "width": 1920, "height": 1080}
    return Detections(**header | fields, frame_number=frame_number, boxes=rows)


def write_video(path, images, fps=25):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", fps, {"crf": "16"})
        stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        stream.codec_context.pix_fmt = "yuv420p"
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
        container.mux(stream.encode())
    return path


def format_mot_box(left, top, right, bottom):
    return f"{left:.2f},{top:.2f},{right - left:.2f},{bottom - top:.2f}"


def write_sequence(directory, url, video=False):
    """Write a simulated camera as a MOTChallenge sequence, with its ground truth."""
    source = Simulator("s", f"{url}&pixels={video}")
    rows = {"det": [], "gt": []}
    images = []
    for frame in source.read_frames():
        for *box, score, _ in np.frombuffer(frame.recorded, "<f4").reshape(-1, 6):
            rows["det"].append(f"{frame.frame_number},-1,{format_mot_box(*box)},{score:.3f}\n")
        for person_id, box in zip(*source.get_ground_truth(frame.time), strict=True):
            rows["gt"].append(f"{frame.frame_number},{person_id},{format_mot_box(*box)},1,1,1\n")
        if video:
            images.append(np.asarray(frame.image))
    for name, lines in rows.items():
        (directory / name).mkdir(parents=True)
        (directory / name / f"{name}.txt").write_text("".join(lines))
    size = f"imWidth={source.width}\nimHeight={source.height}"
    (directory / "seqinfo.ini").write_text(f"[Sequence]\nframeRate={source.fps:g}\nseqLength={source.length}\n{size}\n")
    np.savetxt(directory / "homography.txt", source.homography)
    if video:
        write_video(directory / "video.mp4", images, fps=round(source.fps))
    return directory
