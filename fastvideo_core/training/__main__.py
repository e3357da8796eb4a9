"""One rank of a training run: `torchrun ... -m fastvideo_core.training SETTINGS.json [INIT_METHOD]`."""

import json
import os
import signal
import sys
from pathlib import Path

from fastvideo_core.errors import FvflowError
from fastvideo_core.files.objects import Objects
from fastvideo_core.lifetime import end_with_parent
from fastvideo_core.training.run_folder import RunFolder
from fastvideo_core.training.settings import TrainSettings


def main(settings_file: str, init_method: str = "env://") -> None:
    end_with_parent(signal.SIGKILL)
    from fastvideo_core.training.parallel import joined_world  # slow, so not before the line above
    from fastvideo_core.training.trainer import train

    settings = TrainSettings.parse(json.loads(Path(settings_file).read_text()))
    folder = RunFolder(Path(settings.output_dir))
    folder.root.mkdir(parents=True, exist_ok=True)
    try:
        with joined_world(init_method) as world:
            train(settings, world)
    except FvflowError as error:
        report = {"message": str(error), "exit_status": error.exit_status}
        Objects(settings.output_dir).write(folder.error.name, json.dumps(report).encode())
        print(error, file=sys.stderr, flush=True)
        os._exit(error.exit_status)  # a normal exit would wait for the other ranks


if __name__ == "__main__":
    main(*sys.argv[1:])
