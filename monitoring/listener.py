"""The listening socket of an HTTP server."""

import socket

from trackcore.errors import TrackbusError


class ServerError(TrackbusError):
    """An HTTP server cannot start."""


def create_listener(host: str, port: int, port_flag: str) -> socket.socket:
    """Bind an IPv4 or IPv6 socket. Raises ServerError, which suggests another value for `port_flag`."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ServerError(
            f"cannot listen on {format_address(host, port)}: {error.strerror}. Try another {port_flag}"
        ) from error


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
