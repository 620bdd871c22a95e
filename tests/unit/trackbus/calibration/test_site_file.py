"""A written site file loads to what was given plus what was found, from any directory, and holds no secret."""

from pathlib import Path

import numpy as np
import pytest

from trackbus.calibration.site_file import SiteFileBuilder
from trackbus.calibration.url_secrets import SecretReplacer
from trackbus.config.loader import load_configuration
from trackcore.calibration.site import CalibratedCamera, SiteCalibration
from trackcore.calibration.travel import TravelTime

HOMOGRAPHY = np.array([[1, 0.5, 3], [0, 2, -4], [0, 0.001, 1]])
NOTHING_FOUND = SiteCalibration({}, {}, {}, {})


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build_site_file(calibration=NOTHING_FOUND, flags=None, config=None, sources=()):
    config_path = None
    if config:
        config_path = Path("given/site.toml")
        config_path.parent.mkdir()
        config_path.write_text(config)
        Path("given/videos").mkdir()
    configuration = load_configuration(flags or {}, config_path, list(sources))
    return SiteFileBuilder(configuration, flags or {}, config_path).build(calibration)


def load_site_file(site_file):
    path = Path("elsewhere/site.toml")
    path.parent.mkdir()
    path.write_text(site_file.text)
    return load_configuration({}, path, [])


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://192.0.2.1:554/Streaming/Channels/101", None),
        ("rtsp://192.0.2.1/cam/realmonitor?channel=1&subtype=0", None),
        ("http://[2001:db8::1]/front-door2.mjpg", None),
        ("sim://1/2?people=3", None),
        ("rtsp://viewer:${PASSWORD}@192.0.2.1/main?token=${TOKEN}", None),
        ("rtsp://admin:p@ss@192.0.2.1/live", "rtsp://${CAMERA_A_USER}:${CAMERA_A_PASSWORD}@192.0.2.1/live"),
        ("rtsp://apitoken@192.0.2.1", "rtsp://${CAMERA_A_USER}@192.0.2.1"),
        ("rtsp://${NAME}:hunter2@192.0.2.1", "rtsp://${NAME}:${CAMERA_A_PASSWORD}@192.0.2.1"),
        ("rtsps://192.0.2.1:7441/kQ3vZ8xw1LmN", "rtsps://192.0.2.1:7441${CAMERA_A_PATH}"),
        ("rtsp://192.0.2.1/hunter2/video", "rtsp://192.0.2.1${CAMERA_A_PATH}"),
        ("rtsp://admin:hunter2/live", "${CAMERA_A_URL}"),
        ("rtsp://${HOST}:${PORT}/live", None),
        ("rtsp://192.0.2.1/swordfish", "rtsp://192.0.2.1${CAMERA_A_PATH}"),
        ("http://192.0.2.1/video?pwd=123", "http://192.0.2.1${CAMERA_A_PATH}"),
        ("http://192.0.2.1/video?12345678", "http://192.0.2.1${CAMERA_A_PATH}"),
        ("http://192.0.2.1/${KEY}/video?pwd=abc", "http://192.0.2.1/${KEY}${CAMERA_A_PATH}"),
        ("http://192.0.2.1/video?pwd=a@b", "${CAMERA_A_URL}"),
    ],
)
def test_replace_secrets_url_keeps_only_its_public_parts(url, expected):
    assert SecretReplacer().replace_secrets("a", url) == (expected or url)


def test_site_file_variables_set_gives_the_original_urls(monkeypatch):
    urls = {"a-b": "rtsp://admin:p%40ss@192.0.2.1/live?auth=Zx81", "a b": "rtsp://root:other@192.0.2.2/live"}
    site_file = build_site_file(sources=[f"{name}={url}" for name, url in urls.items()])
    values = ["admin", "p@ss", "/live?auth=Zx81", "root", "other"]
    for variable, value in zip(site_file.variables, values, strict=True):
        monkeypatch.setenv(variable, value)
        assert value not in site_file.text
    assert {name: camera.source for name, camera in load_site_file(site_file).cameras.items()} == urls


def test_site_file_given_config_keeps_its_keys_and_references_but_not_its_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("DOOR_PASSWORD", "hunter2")
    monkeypatch.setenv("DAY", "monday")
    monkeypatch.setenv("SERVER", "http://192.0.2.2")
    Path("model.onnx").touch()
    config = """
        lag = 2
        token = "page-token"
        [cameras]
        gate = "${SERVER}/video?key=Zx81"
        yard = "videos/${DAY}.mp4"
        [cameras.door]
        source = "rtsp://viewer:${DOOR_PASSWORD}@192.0.2.1/main"
        privacy = [[0.5, 0, 1, 0.25], [[0, 0], [0.1, 0], [0, 0.1]]]
        Max-FPS = 5
        ca_file = "ca.pem"
        time-offset = 60
        points = [[0, 0, 0, 0], [9, 0, 1, 0], [9, 9, 1, 1], [0, 9, 0, 1]]
        travel = { gate = [1, 2] }
    """
    door = CalibratedCamera(0, HOMOGRAPHY, -1.25, (0, 0, 3), np.zeros((0, 2)))
    calibration = SiteCalibration({"door": door}, {}, {}, {("yard", "door"): TravelTime(4, 20, 9)})
    site_file = build_site_file(calibration, {"detector": "model.onnx", "identity": False}, config)
    assert not any(secret in site_file.text for secret in ("hunter2", "page-token", "Zx81"))
    assert list(site_file.variables) == ["TRACKBUS_TOKEN", "CAMERA_GATE_PATH"]
    monkeypatch.setenv("CAMERA_GATE_PATH", "/video?key=Zx81")

    given = load_configuration({}, Path("given/site.toml"), [])
    loaded = load_site_file(site_file)
    assert (loaded.settings.lag, loaded.settings.identity) == (2, True)
    assert loaded.settings.detector == str(tmp_path / "model.onnx")
    assert loaded.cameras["gate"] == given.cameras["gate"]
    assert loaded.cameras["yard"].source == str(tmp_path / "given/videos/monday.mp4")
    assert loaded.cameras["door"] == given.cameras["door"].model_copy(
        update={
            "homography": tuple(map(tuple, HOMOGRAPHY.tolist())),
            "points": [],
            "time_offset": 58.75,
            "travel": {"gate": (1, 2), "yard": (4, 20)},
        }
    )


@pytest.mark.parametrize("name", ['a"]\n[b', "a.b", "入口", "tab\t\\", "\x1b[0m\x7f", "#"])
def test_site_file_any_camera_name_stays_one_name(name, tmp_path):
    calibration = SiteCalibration({}, {}, {}, {(name, "other"): TravelTime(4, 20, 9)})
    cameras = load_site_file(build_site_file(calibration, sources=[f"{name}=a.mp4", "other=b.mp4"])).cameras
    assert list(cameras) == [name, "other"]
    assert cameras[name].source == str(tmp_path / "a.mp4")
    assert cameras["other"].travel == {name: (4, 20)}


def test_site_file_keeps_ground_zones_and_the_path_of_detections():
    config = '[ground_zones]\nhall = [0, 0, 2, 2]\n[cameras.a]\nsource = "a.mp4"\ndetections = "a.csv"\n'
    camera = load_site_file(build_site_file(config=config)).cameras["a"]
    assert camera.ground_zones == {"hall": [(0, 0), (2, 0), (2, 2), (0, 2)]}
    assert camera.detections == Path("given/a.csv").absolute()
