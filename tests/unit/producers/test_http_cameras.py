"""Live HTTP cameras: without timestamps, and in segments."""

import contextlib
import http.server
import itertools
import threading
import time

import cv2
import numpy as np
import pytest

from producers.sources import network_camera
from producers.sources.base import SourceError
from producers.sources.http_stream import PlayoutSchedule
from producers.sources.live_timing import measure_arrival_rate
from producers.sources.network_camera import NetworkCamera
from tests.support.recordings import get_indices, write_clip
from tests.support.video_packets import decode_records, encode_records


@contextlib.contextmanager
def serve_chunks(get_chunks, headers=()):
    """Yields the URL of a server that answers with `get_chunks(path)`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.writelines(get_chunks(self.path))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def read_one_connection(url, frame_count):
    source = NetworkCamera("a", url)
    source.passes_packets = True
    with contextlib.closing(source.read_connection()) as frames:
        return decode_records(encode_records(itertools.islice(frames, frame_count)))


@pytest.mark.parametrize("segment_type", ["mpegts", "fmp4"])
def test_hls_with_segments_longer_than_the_read_timeout_keeps_its_connection(tmp_path, monkeypatch, segment_type):
    monkeypatch.setattr(network_camera, "_READ_TIMEOUT_SECONDS", 0.01)
    playlist = write_clip(tmp_path / "a.m3u8", range(36), hls_time="1", hls_segment_type=segment_type).read_text()
    header, *segments = playlist.replace("#EXT-X-ENDLIST", "").split("#EXTINF")
    segment_counts = itertools.count(1)

    def get_chunks(path):
        if path.endswith(".m3u8"):
            return ["#EXTINF".join([header, *segments[: next(segment_counts)]]).encode()]
        return [(tmp_path / path[1:]).read_bytes()]

    with serve_chunks(get_chunks) as url:
        frames = read_one_connection(f"{url}/a.m3u8", 20)
    assert get_indices(frames) == list(range(20))
    assert {(frame.live, bool(frame.video), frame.fps) for frame in frames} == {(True, True, 10)}
    assert (np.diff([frame.time for frame in frames]) > 0).all()


@pytest.mark.parametrize("flags", ["frag_keyframe+empty_moov", "frag_keyframe", "frag_keyframe+cmaf"])
def test_fragmented_mp4_without_a_length_is_a_live_camera(tmp_path, flags):
    content = write_clip(tmp_path / "a.mp4", range(24), movflags=flags).read_bytes()
    with serve_chunks(lambda _: [content]) as url:
        assert get_indices(read_one_connection(url, 15)) == list(range(15))


@pytest.mark.parametrize(("flags", "has_length"), [("faststart", True), ("faststart", False), ("frag_keyframe", True)])
def test_finite_mp4_is_refused_as_a_recording(tmp_path, flags, has_length):
    content = write_clip(tmp_path / "a.mp4", range(24), movflags=flags).read_bytes()
    headers = [("Content-Length", len(content))] if has_length else []
    with serve_chunks(lambda _: [content], headers) as url, pytest.raises(SourceError, match="is a recording"):
        read_one_connection(url, 1)


def test_mjpeg_camera_is_timed_by_arrival_and_times_out_when_silent(monkeypatch):
    monkeypatch.setattr(network_camera, "_READ_TIMEOUT_SECONDS", 0.5)
    jpeg = cv2.imencode(".jpg", np.random.default_rng(0).integers(0, 255, (96, 96, 3), np.uint8))[1].tobytes()
    is_done = threading.Event()

    def get_chunks(_):
        yield 100 * (b"--b\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (len(jpeg), jpeg))
        is_done.wait()

    frames = []
    with (
        serve_chunks(get_chunks, [("Content-Type", "multipart/x-mixed-replace;boundary=b")]) as url,
        pytest.raises(SourceError, match="does not answer"),
    ):
        frames.extend((frame, time.time()) for frame in NetworkCamera("a", url).read_connection())
    is_done.set()
    assert len(frames) >= 99
    assert all(frame.time <= read_time + 1 for frame, read_time in frames)


def test_measure_arrival_rate_spaces_the_first_burst_and_follows_a_change():
    capture_times = np.cumsum([*40 * [0.2], *80 * [0.5]])
    arrival_times = np.maximum(capture_times, capture_times[2])
    times, rates, _ = zip(*measure_arrival_rate(zip(arrival_times, itertools.count())), strict=True)
    assert times == pytest.approx(capture_times)
    assert rates[:40] == 40 * (5,) and rates[-1] == pytest.approx(2, rel=0.2)


@pytest.mark.parametrize("timestamp_jump", [0, -500, 9000])
def test_playout_schedule_spreads_long_segments_and_recovers_capture_times(timestamp_jump):
    capture_times = 1000 + np.arange(600) / 10
    arrival_times = np.repeat(capture_times[59::60], 60) + 0.05
    timestamps = capture_times - 500 + timestamp_jump * (np.arange(600) >= 330)
    schedule = PlayoutSchedule(fps=10)
    due_times = []
    estimated_times = []
    for segment in np.split(np.column_stack([timestamps, arrival_times]), 10):
        for media_time, due_time in [schedule.add_packet(*packet) for packet in segment]:
            due_times.append(due_time)
            estimated_times.append(schedule.compute_capture_time(media_time))
    assert (due_times >= arrival_times - 1e-6).all()
    assert np.diff(due_times) == pytest.approx(0.1, abs=0.07)
    assert estimated_times == pytest.approx(capture_times, abs=0.1)
