"""No part of a source that may be a secret is shown. Nothing here opens a connection."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from producers.config import parse_source_arguments
from producers.multiplexer import SourceConfig, SourceMultiplexer
from producers.urls import get_url_origin, get_url_scheme, redact_urls
from tests.support.processes import run_trackbus
from trackbus.config.loader import load_configuration
from trackcore.errors import TrackbusError

URLS = [
    "rtsp://u:s3cret@h/x",
    "rtsp://u:s3@cr/et@h",
    "http://h/v?user=u&password=a@s3cret",
    "rtmp://h/live/s3cret",
    "https://h:8443/s3cret.m3u8",
    "rtsp://h/live/x@s3cret",
    "rtsp://u:s3cret/x",
    "rtsp://h\\live\\s3cret",
]
MISTYPED_URLS = [
    "rtsp:/h/a?password=s3cret",
    "rtsp//h/live/s3cret",
    "rtsp:h/live/s3cret",
    "rtsp:\\\\h\\s3cret",
    "u:s3cret@h/x",
    "u:a=s3cret@h/x",
    "h/a?password=s3cret",
    "192.0.2.1/live/s3cret",
    "h:554/s3cret",
    "h/a?password=x@s3cret",
]
# In free text, these cannot be told from a path or a word.
AMBIGUOUS_SOURCES = ["cam.example/live/s3cret", "//h/s3cret", "h/user=u_password=s3cret", "rstp://h/s3cret"]


def describe_cameras(cameras):
    """All that a user would see of them: their names, and the origin or the error."""
    try:
        SourceMultiplexer(cameras, SourceConfig())
    except TrackbusError as error:
        return f"{list(cameras)} {error}"
    return f"{list(cameras)} {[get_url_origin(camera.source) for camera in cameras.values()]}"


@pytest.mark.parametrize("source", URLS + MISTYPED_URLS + AMBIGUOUS_SOURCES)
def test_source_shows_no_secret_as_an_argument_or_in_the_site_file(source, tmp_path):
    (tmp_path / "site.toml").write_text(f"[cameras.door]\nsource = '{source}'")
    assert "s3" not in describe_cameras(load_configuration({}, tmp_path / "site.toml", []).cameras)
    assert "s3" not in describe_cameras(parse_source_arguments([source], []))
    assert "s3" not in describe_cameras(parse_source_arguments([f"door={source}"], []))


@pytest.mark.parametrize("url", URLS + MISTYPED_URLS)
def test_redact_urls_removes_the_secret_from_a_message(url):
    message = redact_urls(f"cannot open '{url}': no")
    assert message.startswith("cannot open ") and message.endswith(": no")
    assert "s3" not in message and "cr" not in message


@pytest.mark.parametrize(
    "text", ["live page: http://[::1]:8700/", "rtsp://h:554: no", "sim://1/0?fps=0: no", "a scheme such as rtsp://"]
)
def test_redact_urls_keeps_text_without_secrets(text):
    assert redact_urls(text) == text


@given(st.text("ab:/@?=&#%", max_size=8), st.text("ab:/@?=&#%", max_size=8))
def test_get_url_origin_hides_any_password_and_any_path(before, after):
    for url in (f"rtsp://u:{before}SECRET{after}@h/x", f"rtsp://h/{before}SECRET{after}"):
        assert get_url_scheme(url) == "rtsp" and "SECRET" not in get_url_origin(url)


def test_default_names_come_from_hosts_and_files(tmp_path):
    (tmp_path / "a=b.mp4").touch()
    sources = ["rtsp://h:554/a", "rtsp://h:554/b", "sim://1/2?fps=5", "missing.mp4", f"{tmp_path}/a=b.mp4"]
    assert list(parse_source_arguments(sources, [])) == ["h-554", "h-554-2", "sim-1-2", "missing", "a=b"]


@pytest.mark.parametrize("key", ["max_fps", "classes", "privacy"])
def test_validation_error_shows_no_secret_of_a_misplaced_url(key, tmp_path):
    (tmp_path / "site.toml").write_text(f"[cameras.door]\nsource = 'a'\n{key} = 'rtsp://u:s3cret{'x' * 60}@h'")
    with pytest.raises(TrackbusError, match=key) as raised:
        load_configuration({}, tmp_path / "site.toml", [])
    assert "s3" not in str(raised.value)


@pytest.mark.parametrize("command", ["run", "doctor", "worker l1"])
def test_command_shows_no_secret_of_mistyped_urls(command, tmp_path):
    result = run_trackbus(*command.split(), *MISTYPED_URLS, "--detector", "recorded", "--rescue", "off", cwd=tmp_path)
    assert result.returncode != 0 and "..." in result.stdout + result.stderr
    assert "s3" not in result.stdout + result.stderr
