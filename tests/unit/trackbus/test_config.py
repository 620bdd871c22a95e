import pytest

from trackbus.config.loader import ConfigurationError, load_configuration

SITE = 'k = 5\nl2 = "window"\n\n[cameras.door]\nsource = "rtsp://door/main"\nmax_fps = 10\n'


@pytest.fixture
def load_site(tmp_path):
    def load_text(text, **flags):
        (tmp_path / "site.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_configuration(flags, tmp_path / "site.toml", [])

    return load_text


def test_precedence_is_flag_then_variable_then_file_then_preset(load_site, monkeypatch):
    settings = load_site(SITE, preset="windowtracker").settings
    assert (settings.k, settings.tracker) == (5, "bytetrack")
    monkeypatch.setenv("TRACKBUS_K", "6")
    assert load_site(SITE).settings.k == 6
    assert load_site(SITE, k="7").settings.k == 7


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + SITE.replace("\n", "\r\n\r\n"),
        "# Main site\n" + SITE.replace("max_fps", "Max-FPS").replace("window", "Window").replace("cameras", "Cameras"),
    ],
)
def test_site_file_variants_give_the_same_configuration(load_site, text):
    assert load_site(text) == load_site(SITE)


INVALID_SITES = [
    (SITE.replace("k =", "trakcer ="), "unknown key 'trakcer'; did you mean 'tracker'"),
    (SITE.replace("max_fps", "max_fsp"), "camera 'door': unknown key 'max_fsp'; did you mean 'max_fps'"),
    (SITE.replace("window", "windwo"), "'windwo' for l2.*did you mean 'window'"),
    (SITE.replace("10", "-1"), "max_fps: it should be greater than 0"),
    (SITE + "privacy = [[0, 0, 640, 480]]", "fractions of the frame"),
    (SITE + "privacy = [[0.3, 0, 0.3, 1]]", r"'\[0.3, 0, 0.3, 1\]' for privacy: a region has no area"),
    (SITE + "points = [[0, 0, 1, 1]]", "at least four points"),
    (SITE + "points = [[0, 0, 0, 0], [9, 0, 1, 0], [9, 9, 0, 1], [0, 9, 1, 1]]", "camera 'door': the points fold"),
    (SITE.replace("//door", "//u:${NOT_SET}@door"), "NOT_SET is not set"),
    ("Main site\n" + SITE, "not valid TOML.*line 1"),
    (SITE.encode("utf-16"), "save it as UTF-8"),
    ("k = " + "[" * 5000, "nested too deeply"),
    ("#" * (9 << 20), "larger than the limit"),
]


@pytest.mark.parametrize(("text", "cause"), INVALID_SITES, ids=range(len(INVALID_SITES)))
def test_invalid_site_file_is_refused_with_its_cause(load_site, text, cause):
    with pytest.raises(ConfigurationError, match=cause):
        load_site(text)


def test_password_is_expanded_from_the_environment_and_not_shown(load_site, monkeypatch):
    monkeypatch.setenv("DOOR", "p@ss/w:rd")
    camera = load_site(SITE.replace("//door", "//admin:${DOOR}@door")).cameras["door"]
    assert camera.source == "rtsp://admin:p%40ss%2Fw%3Ard@door/main"
    assert "admin" not in repr(camera)
