"""The HTTP server for /metrics, /healthz and /readyz."""

import threading
from collections.abc import Callable, Mapping
from http import HTTPStatus
from http.server import ThreadingHTTPServer

from prometheus_client import CollectorRegistry, MetricsHandler

from monitoring.listener import create_listener


def start_health_server(
    host: str, port: int, metric_registry: CollectorRegistry, probes: Mapping[str, Callable[[], bool]]
) -> None:
    """Serve from a daemon thread. A path in `probes` answers 200 or 503, and any other path the metrics."""

    class Handler(MetricsHandler):
        registry = metric_registry

        def do_GET(self) -> None:
            if self.path not in probes:
                super().do_GET()
                return
            self.send_response(HTTPStatus.OK if probes[self.path]() else HTTPStatus.SERVICE_UNAVAILABLE)
            self.send_header("Content-Length", "0")
            self.end_headers()

    server = ThreadingHTTPServer((host, port), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = create_listener(host, port, "--metrics-port")
    threading.Thread(target=server.serve_forever, daemon=True).start()
