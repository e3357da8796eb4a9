"""Listening on loopback."""

import os
import socket

from fastvideo_core.errors import RequestError

LOOPBACK = "127.0.0.1"


def listen_on(port: int = 0) -> socket.socket:
    """Take the port, or any for 0. No other user can answer there until the socket is closed."""
    try:
        return socket.create_server((LOOPBACK, port))
    except OSError as error:
        raise RequestError(
            f"Cannot listen on port {port} ({os.strerror(error.errno or 0)}). Choose another --port."
        ) from None


def port_of(listener: socket.socket) -> int:
    port: int = listener.getsockname()[1]
    return port


def free_port() -> int:
    with listen_on() as listener:
        return port_of(listener)
