"""The process that holds an embedded Ray: `python -m tasks.runtime.ray_head FOLDER`.

It writes Ray's address to FOLDER/address, and shuts Ray down when it is terminated or its parent ends.
"""

import os
import shutil
import sys
from pathlib import Path


def main(folder: Path) -> None:
    # Without this file Ray asks cloud metadata addresses where it is, even with usage statistics off.
    assert (Path.home() / "ray_bootstrap_config.yaml").exists()
    # Actors exchange only small values. Ray would set 30% of the memory aside for them, and deny it to the models.
    os.environ.setdefault("RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES", str(1 << 30))
    import ray

    try:
        ray.init(address="local", include_dashboard=False, log_to_driver=False)
        (folder / "address.partial").write_text(ray.get_runtime_context().gcs_address)
        (folder / "address.partial").rename(folder / "address")
        sys.stdin.read()
    finally:
        ray.shutdown()
        shutil.rmtree(folder / "ray", ignore_errors=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
