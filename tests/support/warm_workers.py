"""Ray workers that are forks of a process which has imported torch, diffusers and transformers already.

Those imports take most of a small run's time, once for each actor. Ray starts this file in place of its own worker
program. It hands its arguments and environment to the server, whose fork then runs Ray's program, and each of the two
ends when the other does. The forks import fvflow and Ray themselves.
"""

import gc
import importlib.util
import json
import os
import runpy
import signal
import socket
import sys
import threading

LIBRARIES = {
    "diffusers": ["AutoencoderKLWan", "UniPCMultistepScheduler", "WanTransformer3DModel"],
    "transformers": ["AutoTokenizer", "CLIPVisionModel", "UMT5EncoderModel"],
}
SERVE = "--serve-forks-as-the-workers-of-a-ray-node"
READY = "serving forks"


def _address():
    return os.path.join(os.environ["RAY_TMPDIR"], "forks")


def _next_worker():
    """Accept clients for ever, forking for each. Returns only in a fork, with that client's connection."""
    server = socket.create_server(_address(), family=socket.AF_UNIX)
    gc.disable()
    for library, names in LIBRARIES.items():
        for name in names:
            getattr(importlib.import_module(library), name)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    print(READY, flush=True)
    while True:
        client, _ = server.accept()
        if not os.fork():
            server.close()
            return client
        client.close()


def _run_worker(client):
    def end_with_client():
        client.recv(1)
        os.kill(os.getpid(), signal.SIGKILL)

    os.setsid()  # Ray ends a worker's whole process group
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    sys.argv[1:], environment = json.loads(client.makefile().readline())
    os.environ.update(environment.items() - os.environ.items())
    threading.Thread(target=end_with_client, daemon=True).start()
    ray = os.path.dirname(importlib.util.find_spec("ray").origin)
    runpy.run_path(f"{ray}/_private/workers/default_worker.py", run_name="__main__")


def _ask_for_worker():
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(_address())
        server.sendall(json.dumps([sys.argv[1:], dict(os.environ)]).encode() + b"\n")
        server.recv(1)


if __name__ == "__main__":
    if SERVE in sys.argv:
        _run_worker(_next_worker())
    else:
        _ask_for_worker()
