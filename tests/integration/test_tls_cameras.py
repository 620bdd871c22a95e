"""Cameras over TLS, against mediamtx and ffmpeg on loopback, with a CA made for the test."""

import contextlib

import pytest

from producers.multiplexer import SourceConfig, SourceMultiplexer
from producers.sources.base import SourceError
from producers.sources.network_camera import NetworkCamera
from tests.conftest import find_program
from tests.support.camera_server import CameraServer, create_certificate
from tests.support.processes import Process, find_free_port, wait_until
from trackbus.config.loader import load_configuration


@pytest.fixture
def ca_file(tmp_path):
    return create_certificate(tmp_path, "ca")


def read_first_frame(source):
    """Retries while the server or its publisher is starting."""

    def try_read():
        try:
            with contextlib.closing(source.read_connection()) as frames:
                return next(frames)
        except SourceError as error:
            if not str(error).endswith(("has no stream at that path", "Connection refused")):
                raise

    return wait_until(try_read)


def test_rtsps_camera_is_verified_with_its_ca_file_or_the_system_store(tmp_path, ca_file, monkeypatch):
    with CameraServer(tmp_path, create_certificate(tmp_path, "server", ca_file)) as server:
        (tmp_path / "site.toml").write_text(f'[cameras.a]\nsource = "{server.tls_url}"\nca_file = "ca.pem"')
        cameras = load_configuration({}, tmp_path / "site.toml", []).cameras
        assert read_first_frame(SourceMultiplexer(cameras, SourceConfig()).readers["a"].source).width == 320
        with pytest.raises(SourceError, match=r"unable to get local issuer certificate.*ca_file"):
            read_first_frame(NetworkCamera("a", server.tls_url))
        monkeypatch.setenv("SSL_CERT_FILE", str(ca_file))
        assert read_first_frame(NetworkCamera("a", server.tls_url)).width == 320


def test_rtsps_camera_with_another_hosts_certificate_is_refused_by_cause(tmp_path, ca_file):
    certificate = create_certificate(tmp_path, "server", ca_file, subject_alt_name="DNS:other.example")
    with CameraServer(tmp_path, certificate) as server, pytest.raises(SourceError, match="mismatch") as raised:
        read_first_frame(NetworkCamera("a", server.tls_url, ca_file))
    assert "s3cret" not in str(raised.value)


def test_https_camera_is_verified_with_its_ca_file(tmp_path, ca_file):
    certificate = create_certificate(tmp_path, "server", ca_file)
    port = find_free_port()
    url = f"https://127.0.0.1:{port}/video"
    arguments = f"-nostdin -re -f lavfi -i testsrc2=s=160x120:r=20 -f mpjpeg -listen 1 -cert_file {certificate}".split()
    with Process(
        [find_program("ffmpeg"), *arguments, "-key_file", certificate.with_suffix(".key"), url], tmp_path / "log"
    ):
        assert read_first_frame(NetworkCamera("a", url, ca_file)).width == 160


@pytest.mark.parametrize(("name", "cause"), [("missing.pem", "cannot read ca_file"), ("ca.key", "no PEM certificate")])
def test_invalid_ca_file_is_refused_before_connecting(ca_file, name, cause):
    with pytest.raises(SourceError, match=cause):
        NetworkCamera("a", "rtsps://127.0.0.1/a", ca_file.with_name(name))
