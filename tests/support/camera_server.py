"""An RTSP camera on loopback: mediamtx, with ffmpeg as its publisher."""

import json
import socket
import subprocess

from tests.conftest import find_program
from tests.support.processes import Process, find_free_port, wait_until

PASSWORD = "cam-s3cret"
STREAM_KEY = "key-s3cret"


def create_certificate(directory, name, issuer=None, subject_alt_name="IP:127.0.0.1"):
    """Write <name>.pem and <name>.key, and return the first's path. Without an `issuer`, it is a CA."""
    path = directory / f"{name}.pem"
    arguments = ["req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-days", "2"]
    arguments += ["-subj", f"/CN={name}", "-out", path, "-keyout", path.with_suffix(".key")]
    if issuer:
        arguments += ["-CA", issuer, "-CAkey", issuer.with_suffix(".key")]
        arguments += ["-addext", f"subjectAltName={subject_alt_name}", "-addext", "basicConstraints=CA:FALSE"]
    subprocess.run([find_program("openssl"), *arguments], check=True, capture_output=True)
    return path


class CameraServer:
    """With a `certificate` from create_certificate, it also serves `tls_url`."""

    def __init__(self, directory, certificate=None, video_path=None):
        """It loops the packets of `video_path`, or else encodes a test pattern."""
        self._video_path = video_path
        self._directory = directory
        self._certificate = certificate
        self._port = find_free_port()
        self._tls_port = find_free_port()
        self.processes = []
        self.url = f"rtsp://viewer:{PASSWORD}@127.0.0.1:{self._port}/{STREAM_KEY}"
        self.tls_url = f"rtsps://viewer:{PASSWORD}@127.0.0.1:{self._tls_port}/{STREAM_KEY}"
        self.default_name = f"127.0.0.1-{self._port}"

    def start(self, size="320x240", password=PASSWORD):
        config_path = self._directory / f"mediamtx-{self._port}.yml"
        config_path.write_text(json.dumps(self._create_config(password)))
        self.processes = [Process([find_program("mediamtx"), config_path], self._directory / "mediamtx.log")]
        wait_until(self._is_listening)
        source = f"-f lavfi -i testsrc2=s={size}:r=15 -c:v libx264 -preset ultrafast -g 15".split()
        if self._video_path:
            source = ["-stream_loop", "-1", "-i", self._video_path, "-c", "copy"]
        target = f"-f rtsp -rtsp_transport tcp rtsp://127.0.0.1:{self._port}/{STREAM_KEY}".split()
        command = [find_program("ffmpeg"), "-nostdin", "-v", "error", "-re", *source, *target]
        self.processes.append(Process(command, self._directory / "ffmpeg.log"))
        return self

    def _create_config(self, password):
        config = dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False) | {
            "rtspAddress": f"127.0.0.1:{self._port}",
            "rtspTransports": ["tcp"],
            "paths": {STREAM_KEY: {}},
            "authInternalUsers": [
                {"user": "any", "permissions": [{"action": "publish"}]},
                {"user": "viewer", "pass": password, "permissions": [{"action": "read"}]},
            ],
        }
        if self._certificate:
            config |= {
                "rtspEncryption": "optional",
                "rtspsAddress": f"127.0.0.1:{self._tls_port}",
                "rtspServerCert": str(self._certificate),
                "rtspServerKey": str(self._certificate.with_suffix(".key")),
            }
        return config

    def _is_listening(self):
        assert self.processes[0].is_running, self.processes[0].log
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._tls_port if self._certificate else self._port)) == 0

    def kill(self):
        for process in self.processes:
            process.kill()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
