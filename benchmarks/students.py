"""Full-size traces of DMD2 on fake tensors, under the memory plan that each machine gets, against its estimate."""

import sys
import tempfile
from pathlib import Path

from benchmarks.published import write_configs
from benchmarks.tracing import traced_memory
from fastvideo_core.models.families import open_model
from fastvideo_core.training.memory.estimate import GIB, estimate_memory
from fastvideo_core.training.memory.planner import Hardware, Planner
from fastvideo_core.training.memory.step import Workload
from fastvideo_core.training.settings import TrainSettings

_LORA = {"lora_rank": 32}
_CASES = [  # the model, its settings, and the number of 80 GB cards. A pair's low-noise run is its larger one
    ("Wan2.2-TI2V-5B", _LORA, 1),
    ("Wan2.1-I2V-14B-480P", _LORA, 1),
    ("Wan2.2-I2V-A14B", _LORA | {"expert": "low"}, 1),
    ("Wan2.2-T2V-A14B", {"expert": "low"}, 16),
]
# Two steps hold as much memory as four, and are traced sooner.
_STUDENT = {"objective": "dmd", "student_timesteps": "1000,500", "mixed_precision": "bf16"}
_TOLERANCE = 0.1


def main() -> None:
    missed = []
    for name, options, ranks in _CASES:
        with tempfile.TemporaryDirectory() as root:
            places = {"model_path": write_configs(name, Path(root, "model")), "data_path": "a", "output_dir": "b"}
            settings = TrainSettings.parse(places | _STUDENT | options)
            model = open_model(settings.model_path, settings.cache)
            height, width, frames, _ = model.geometry.native
            shape = model.geometry.latent_shape(frames, height, width)
            tokens = model.geometry.tokens(shape)
            work = Workload(tokens, tokens, shape[1], ranks=ranks)
            planner = Planner(settings, model, work, Hardware(79 * GIB))
            estimate = estimate_memory(settings, model, work, planner.plan).allocated
            traced = traced_memory(settings, model, planner.plan, ranks, shape)
        print(f"{name}, {options}, {ranks} x 80 GB: {planner.plan}")
        print(f"  estimated {estimate / GIB:.1f} GiB, traced {traced / GIB:.1f} GiB", flush=True)
        if not planner.fits or abs(estimate - traced) > _TOLERANCE * traced:
            missed.append(name)
    sys.exit(f"Does not fit, or is misjudged: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
