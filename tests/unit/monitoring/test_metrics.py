import socket
from collections import Counter
from types import SimpleNamespace

import pytest

from monitoring import watchdog
from monitoring.metrics import Metrics
from schemas.events import Frame
from tests.support.processes import fetch_url, find_free_port
from tests.support.scenes import make_detections_event
from trackbus.runners.local import Pipeline


def create_stage(**metric_values):
    return SimpleNamespace(name="l1", metric_values={key: Counter(values) for key, values in metric_values.items()})


def test_scrape_skips_an_unknown_key_and_labels_the_others():
    metrics = Metrics()
    metrics.add_sources(create_stage(a={"typo": 1, "skipped:stale": 2}, shop={"buffered_reports": 3}))
    get_value = metrics.registry.get_sample_value
    assert get_value("trackbus_frames_skipped_total", {"stage": "l1", "camera": "a", "reason": "stale"}) == 2
    assert get_value("trackbus_buffered_reports", {"stage": "l1", "site": "shop"}) == 3
    assert get_value("trackbus_dead_letters_total", {"stage": "l1"}) == 0


def test_server_listens_on_ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    port = find_free_port()
    Metrics("::1", port)
    assert "trackbus_ready" in fetch_url(f"http://[::1]:{port}/metrics")


def test_healthz_fails_only_while_a_batch_makes_no_progress(monkeypatch):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    port = find_free_port()
    metrics = Metrics(port=port)
    stage = create_stage(a={"frames_in": 0})
    metrics.add_sources(stage)

    def is_healthy_after(seconds):
        clock.seconds += seconds
        return fetch_url(f"http://127.0.0.1:{port}/healthz") is not None

    assert is_healthy_after(9999), "start-up and idle time"
    with metrics.mark_busy("l1"):
        assert is_healthy_after(300), "a first batch that compiles"
    with metrics.mark_busy("l1"):
        assert is_healthy_after(600), "a model that is always slow"
    for _ in range(100):
        with metrics.mark_busy("l1"):
            clock.seconds += 0.1
    with metrics.mark_busy("l1"):
        assert is_healthy_after(50)
        stage.metric_values["a"]["frames_in"] += 1
        assert is_healthy_after(50), "a long batch that advances"
        assert not is_healthy_after(61)
    assert is_healthy_after(0)


def test_healthz_fails_while_a_stage_of_the_local_runner_hangs(monkeypatch):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    port = find_free_port()
    responses = []

    def process(events, may_defer_output):
        for seconds in (0, watchdog.FIRST_BATCH_TIMEOUT_SECONDS + 1):
            clock.seconds = seconds
            responses.append(fetch_url(f"http://127.0.0.1:{port}/healthz"))
        return []

    stage = SimpleNamespace(name="l1", process=process)
    Pipeline([stage], metrics=Metrics(port=port)).process([make_detections_event(1, [])])
    assert responses == ["", None]


def test_polls_without_frames_do_not_shorten_the_timeout_of_the_first_batch(monkeypatch):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    port = find_free_port()
    responses = []

    def process(events, may_defer_output=False):
        if events:
            clock.seconds = watchdog.FIRST_BATCH_TIMEOUT_SECONDS - 1
            responses.append(fetch_url(f"http://127.0.0.1:{port}/healthz"))
        return []

    stage = SimpleNamespace(name="detect", process=process, may_hold_output=False)
    pipeline = Pipeline([stage], metrics=Metrics(port=port))
    pipeline.process([])
    pipeline.process([Frame(camera="a", stream=1, frame_number=1, time=0, width=9, height=9)])
    assert responses == [""]
