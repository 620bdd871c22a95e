"""The console's HTTP server: the page's files, and the Host, Origin and token rules for every route."""

import asyncio
import hmac
import ipaddress
import logging
import socket
import threading
import time
from collections.abc import Iterable
from http import HTTPStatus
from pathlib import Path
from urllib.parse import quote

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import SecretStr

from monitoring.listener import ServerError, create_listener, format_address
from monitoring.live_view.handling import create_json_response
from trackcore.errors import InvalidInputError, TrackbusError

log = logging.getLogger("trackbus")

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_CONTENT_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",  # with no-referrer, a browser may send "Origin: null" to this server too
    "Cache-Control": "no-store",
}
_COOKIE_NAME = "trackbus"
_MIN_TOKEN_LENGTH = 16
_SHUTDOWN_TIMEOUT_SECONDS = 0.5


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _has_loopback_host_header(request: web.Request) -> bool:
    try:
        return _is_loopback(request.url.host)
    except ValueError:  # the header is malformed
        return False


class LiveViewServer:
    """Serves from a daemon thread until `close`."""

    def __init__(self, routes: Iterable[web.RouteDef], host: str, port: int, token: SecretStr | None) -> None:
        """Raises ServerError if it cannot listen, or if `host` is not loopback and `token` is too short."""
        self._token = token.get_secret_value() if token else ""
        if not _is_loopback(host) and len(self._token) < _MIN_TOKEN_LENGTH:
            raise ServerError(
                f"the page shows people, so on {host} it needs a --token of {_MIN_TOKEN_LENGTH} characters or more"
            )
        listener = create_listener(host, port, "--port")
        self.url = f"http://{format_address(host, listener.getsockname()[1])}/"
        self.last_request_time = time.monotonic()  # of an authorized request
        self._app = web.Application(middlewares=[_format_errors, self._authorize_request])
        self._app.on_response_prepare.append(_add_security_headers)
        self._app.add_routes([*routes, web.get("/", _send_static_file)])
        static_paths = [path for path in _STATIC_DIRECTORY.iterdir() if path.suffix in _CONTENT_TYPES]
        self._app.add_routes(web.get(f"/{path.name}", _send_static_file) for path in static_paths)
        self._loop = asyncio.new_event_loop()
        self._stop_requested = asyncio.Event()
        self._thread = threading.Thread(
            target=self._loop.run_until_complete, args=[self._serve(listener)], name="console_http", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._stop_requested.set)
        self._thread.join()

    async def _serve(self, listener: socket.socket) -> None:
        runner = web.AppRunner(self._app, access_log=None, shutdown_timeout=_SHUTDOWN_TIMEOUT_SECONDS)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        await self._stop_requested.wait()
        await runner.cleanup()

    def _matches_token(self, quoted_token: str) -> bool:
        return hmac.compare_digest(quoted_token.encode(errors="replace"), _quote_token(self._token).encode())

    @web.middleware
    async def _authorize_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Rejects cross-origin requests and, without a token, any Host but loopback, which stops DNS rebinding."""
        origin = request.headers.get("Origin")
        is_cross_origin = origin and origin.partition("://")[2] != request.host
        if is_cross_origin or not (self._token or _has_loopback_host_header(request)):
            raise web.HTTPForbidden(text="This page answers only at its own address.")
        if self._token:
            quoted_token = _quote_token(request.query.get("token", ""))
            if self._matches_token(quoted_token):
                response = web.Response(status=HTTPStatus.SEE_OTHER, headers={"Location": "/"})
                response.set_cookie(_COOKIE_NAME, quoted_token, httponly=True, samesite="Lax")
                return response
            bearer_token = _quote_token(request.headers.get("Authorization", "").removeprefix("Bearer "))
            if not (self._matches_token(request.cookies.get(_COOKIE_NAME, "")) or self._matches_token(bearer_token)):
                raise web.HTTPUnauthorized(text="Open this page once with ?token=YOUR_TOKEN after its address.")
        self.last_request_time = time.monotonic()
        return await handler(request)


def _quote_token(token: str) -> str:
    return quote(token, safe="", errors="replace")


@web.middleware
async def _format_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    if not request.path.startswith("/api/"):
        return await handler(request)
    try:
        return await handler(request)
    except web.HTTPError as error:
        return create_json_response({"error": error.text}, error.status)
    except TrackbusError as error:
        status = HTTPStatus.BAD_REQUEST if isinstance(error, InvalidInputError) else HTTPStatus.CONFLICT
        return create_json_response({"error": str(error).encode(errors="replace").decode()}, status)
    except ConnectionError:  # the client has gone
        raise
    except Exception:
        log.exception("the console failed to answer %s", request.path)
        return create_json_response({"error": "internal error: see the log"}, HTTPStatus.INTERNAL_SERVER_ERROR)


async def _add_security_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_SECURITY_HEADERS)


async def _send_static_file(request: web.Request) -> web.Response:
    path = _STATIC_DIRECTORY / (request.path.removeprefix("/") or "index.html")
    return web.Response(body=path.read_bytes(), content_type=_CONTENT_TYPES[path.suffix], charset="utf-8")
