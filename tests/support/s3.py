"""An S3 server on loopback, behind a relay that a test can cut to cause an outage."""

import json
import os
import selectors
import socket
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from fastvideo_core.process.lifetime import end_with_parent

CREDENTIALS = {"AWS_ACCESS_KEY_ID": "test-access-key", "AWS_SECRET_ACCESS_KEY": "test-secret-not-to-be-stored"}
WEED = os.environ.get("FVFLOW_TEST_WEED")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        return reserved.getsockname()[1]


def wait_until(condition, seconds=240, interval=0.05):
    """Poll until the condition returns a true value, and return that value."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(interval)
    return result


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with (
            suppress(OSError),
            socket.create_connection(("127.0.0.1", self.server.target)) as upstream,
            selectors.DefaultSelector() as ready,
        ):
            for source, sink in ((self.request, upstream), (upstream, self.request)):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                ready.register(source, selectors.EVENT_READ, sink)
            while True:
                for key, _ in ready.select():
                    if not (data := key.fileobj.recv(1 << 20)) or time.monotonic() < self.server.down_until:
                        return
                    key.data.sendall(data)


class Relay(socketserver.ThreadingTCPServer):
    """A TCP proxy in front of the S3 server."""

    daemon_threads = True
    request_queue_size = 128
    down_until = 0.0

    def cut(self, seconds):
        """Drop all traffic for this many seconds. `cut(0)` ends an outage."""
        self.down_until = time.monotonic() + seconds


def _command(port, folder):
    """moto, or SeaweedFS when FVFLOW_TEST_WEED names its `weed` program."""
    if not WEED:
        return [sys.executable, "-m", "tests.support.moto_server", "-H", "127.0.0.1", "-p", str(port)]
    keys = dict(zip(("accessKey", "secretKey"), CREDENTIALS.values(), strict=True))
    identity = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = [f"-{part}.port{kind}={free_port()}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
    options = "-ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB=64 -volume.max=50"
    options += f" -volume.preStopSeconds=0 -s3 -s3.port.iceberg=0 -s3.port={port} -s3.port.grpc={free_port()}"
    return [WEED, "server", f"-dir={folder}", f"-s3.config={folder}/s3.json", *options.split(), *ports]


@contextmanager
def s3_server(public_port, folder):
    port = free_port()
    process = subprocess.Popen(
        _command(port, folder),
        cwd=folder if WEED else Path(__file__).parents[2],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        preexec_fn=end_with_parent,
    )
    try:
        wait_until(lambda: is_listening(port))
        with Relay(("127.0.0.1", public_port), _Relay) as relay:
            relay.target = port
            threading.Thread(target=relay.serve_forever, args=(0.05,), daemon=True).start()
            yield relay
            relay.shutdown()
    finally:
        process.kill()
        process.wait()
