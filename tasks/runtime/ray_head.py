"""The process that holds an embedded Ray: `python -m tasks.runtime.ray_head FOLDER METRICS_PORT`.

It writes Ray's address to FOLDER/address, and kills Ray when it is terminated or its parent ends.
"""

import os
import select
import shutil
import signal
import sys
import traceback
from pathlib import Path

import psutil

from fastvideo_core.process.lifetime import imports_without_gc
from tasks.runtime.processes import kill_each


def _wait_for_the_end() -> None:
    """Wait for SIGTERM, or for stdin to close. A killed parent causes both, so the handler stays during cleanup."""
    signals = list[int]()
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    while not signals and not select.select([sys.stdin], [], [], 0.1)[0]:
        pass


def _leave_out_unused_services() -> None:
    """Start no autoscaler, no forwarding of logs and no usage reporter, for which `ray.init` has no options.

    Each is a Python process that imports Ray, and Ray waits for the reporter. If Ray renames one, it just starts again.
    """
    from ray._private.node import Node

    for method in ("start_monitor", "start_log_monitor", "start_api_server"):
        setattr(Node, method, lambda *_, **__: None)


def main(folder: Path, metrics_port: int) -> None:
    # Without this file Ray asks cloud metadata addresses where it is, even with usage statistics off.
    assert (Path.home() / "ray_bootstrap_config.yaml").exists()
    # Actors exchange only small values. Ray would set 30% of the memory aside for them, and deny it to the models.
    os.environ.setdefault("RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES", str(1 << 30))
    # At Ray's default of 15, actors would get almost no CPU while any other program wants it.
    os.environ.setdefault("RAY_worker_niceness", "0")
    with imports_without_gc():
        import ray

    try:
        _leave_out_unused_services()
        ray.init(
            address="local", include_dashboard=False, log_to_driver=False, _metrics_export_port=metrics_port or None
        )
        (folder / "address.partial").write_text(ray.get_runtime_context().gcs_address)
        (folder / "address.partial").rename(folder / "address")
        _wait_for_the_end()
    except Exception:  # noqa: BLE001 - the exit below would hide it
        traceback.print_exc()
    finally:
        # Ray holds nothing to save. Its own shutdown waits for a stuck raylet, or kills it and leaves its agents
        # trying for a minute to report that.
        kill_each(psutil.Process().children(recursive=True))
        shutil.rmtree(folder / "ray", ignore_errors=True)
        os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
