"""Finding a port to listen on."""

import os
import socket

from fastvideo_core.errors import RequestError


def free_port(wanted: int = 0) -> int:
    """The wanted port on loopback, or any for 0."""
    try:
        with socket.create_server(("127.0.0.1", wanted)) as reserved:
            port: int = reserved.getsockname()[1]
    except OSError as error:
        raise RequestError(
            f"Cannot listen on port {wanted} ({os.strerror(error.errno or 0)}). Choose another --port."
        ) from None
    return port
