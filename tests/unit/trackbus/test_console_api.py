import contextlib
import http.client
import json
import tomllib

import numpy as np
import pytest

from producers.config import CameraConfig
from schemas.events import Frame, get_header_fields
from schemas.image import FrameImage
from tests.support.live_view import create_person_events, create_tracks, open_live_view
from trackbus.live_view.site_editor import SiteEditor

TOKEN = "0123456789abcdef"
LINE = [[0.0, 0.5], [1.0, 0.5]]
SQUARE_POINTS = [[0, 0, 0, 0], [9, 0, 1, 0], [9, 9, 1, 1], [0, 9, 0, 1]]
ROUTES = [
    *(("GET", path) for path in ("/", "/main.js", "/api/status", "/api/map", "/api/counts", "/api/person")),
    *(("GET", path) for path in ("/api/timeline", "/api/history", "/api/setup")),
    *(("POST", path) for path in ("/api/frames", "/api/replay", "/api/search", "/api/setup/preview")),
    ("PUT", "/api/setup"),
]


def send_request(live_view, method, path, body=None, headers=None):
    connection = http.client.HTTPConnection(live_view.url.split("/")[2], timeout=60)
    connection.request(method, path, body, headers or {})
    response = connection.getresponse()
    return response.status, response.read().decode()


def test_every_route_refuses_foreign_hosts_and_origins():
    with open_live_view() as live_view:
        assert send_request(live_view, "GET", "/")[0] == 200
        for headers in ({"Host": "elsewhere.example"}, {"Origin": "http://elsewhere.example"}, {"Origin": "null"}):
            for route in ROUTES:
                status, text = send_request(live_view, *route, headers=headers)
                assert status == 403 and "own address" in text


def test_every_route_with_a_token_requires_it():
    with open_live_view(token=TOKEN) as live_view:
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Cookie": "trackbus=wrong"}):
            assert {send_request(live_view, *route, headers=headers)[0] for route in ROUTES} == {401}
        assert send_request(live_view, "GET", f"/?token={TOKEN}")[0] == 303
        for headers in ({"Authorization": f"Bearer {TOKEN}"}, {"Cookie": f"trackbus={TOKEN}"}):
            assert send_request(live_view, "GET", "/api/status", headers=headers)[0] == 200


def test_bad_requests_get_an_error_that_names_the_cause():
    with open_live_view() as live_view:
        for arguments, expected_status, cause in [
            (("POST", "/api/search", None, {"Content-Length": str(17 << 20)}), 413, "16 MB"),
            (("POST", "/api/frames", b"{"), 400, "invalid request body"),
            (("GET", "/api/map?time=nan"), 400, "time"),
            (("GET", "/api/person"), 400, "global_id"),
            (("GET", "/api/history"), 404, "no history"),
            (("PUT", "/api/setup?camera=a", b"{}"), 403, "--allow-edits"),
        ]:
            status, text = send_request(live_view, *arguments)
            assert status == expected_status and cause in json.loads(text)["error"]


def test_person_with_late_events_has_ordered_segments():
    with open_live_view() as live_view:
        for arguments in [("a", 9, 40, 45, 0.72), ("b", 3, 6, 10, 0.9), ("b", 2, 0, 5)]:
            for event in create_person_events(*arguments):
                live_view.state.write_event(event)
        live_view.state.refresh()
        _, text = send_request(live_view, "GET", "/api/person?global_id=1")
    segments = [(segment["track_id"], segment["confidence"]) for segment in json.loads(text)["segments"]]
    assert segments == [(2, 1), (3, 0.9), (9, 0.72)]


def test_client_that_reads_no_response_blocks_neither_events_nor_other_clients():
    noise = np.random.default_rng(0).integers(0, 256, (1080, 1920, 3), np.uint8)
    frame = Frame(**get_header_fields(create_tracks("a", 1)), image=FrameImage(noise))
    body = json.dumps({"cameras": [{"camera": "a", "max_side": 1920}] * 8})  # more than the socket buffers hold
    with open_live_view() as live_view:
        live_view.state.is_finished = True  # so that no job waits for the CPU budget
        live_view.state.write_event(frame)
        live_view.state.refresh()
        with contextlib.closing(http.client.HTTPConnection(live_view.url.split("/")[2], timeout=60)) as frozen_client:
            frozen_client.request("POST", "/api/frames", body)
            assert int(frozen_client.getresponse().headers["Content-Length"]) > 10 << 20
            live_view.state.write_event(create_tracks("b", 2, [7]))
            live_view.state.refresh()
            _, text = send_request(live_view, "POST", "/api/frames", json.dumps({"cameras": [{"camera": "b"}]}))
    assert json.loads(text)[0]["tracks"][0]["id"] == 7


def test_preview_for_a_camera_from_the_command_line_has_no_secret():
    with open_live_view({"door": CameraConfig(source="rtsp://user:s3cret@127.0.0.1/key-s3cret")}) as live_view:
        _, text = send_request(live_view, "POST", "/api/setup/preview?camera=door", json.dumps({"lines": {"in": LINE}}))
    section = tomllib.loads(json.loads(text)["text"])["cameras"]["door"]
    assert section == {"source": "${CAMERA_DOOR_URL}", "lines": {"in": LINE}}


@pytest.mark.parametrize(
    "section",
    [
        '[cameras]\ndoor = "rtsp://${UNSET}@host/"  # kept\n',
        '[cameras]\ndoor = { source = "a.mp4" }  # kept\n',
        '[cameras.door]\nsource = "a.mp4"\nhomography = [[1, 0, 0], [0, 1, 0], [0, 0, 1]]\n\n[cameras.door.Lines]\n'
        'old = [[0, 0], [1, 1]]\nin = [[0, 0.5], [1, 0.5]]  # kept\n\n[cameras.till]\nsource = "b.mp4"\n',
    ],
)
def test_save_keys_in_each_layout_keeps_comments_and_permissions(tmp_path, section):
    path = tmp_path / "site.toml"
    path.write_text(f"# top\n{section}")
    path.chmod(0o640)
    editor = SiteEditor(path)
    editor.save_keys("door", {"lines": {"in": LINE, 'a"\nb': LINE}, "points": SQUARE_POINTS, "privacy": []})
    config = editor.read_camera("door")
    assert (list(config.lines), len(config.points), config.homography) == (["in", 'a"\nb'], 4, None)
    assert path.read_text().startswith("# top\n") and "# kept" in path.read_text()
    assert path.stat().st_mode & 0o777 == 0o640
    assert list(tmp_path.iterdir()) == [path]
