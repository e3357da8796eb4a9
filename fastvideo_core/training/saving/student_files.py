"""What a student's export says of how to sample it: to people, and to diffusers."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastvideo_core.models.exports import INDEX
from fastvideo_core.sampling.schedule import Student, shifted

_SCHEDULER = "FlowMatchEulerDiscreteScheduler"
_SHIFTS = np.geomspace(0.01, 100, 100_001)[:, None]


def sampling_note(student: Student) -> dict[str, Any]:
    """Return the `sampling` of an export's note."""
    how = "Start from noise. At each sigma, predict the clean video as x - sigma v, and noise it afresh to the next."
    if student.block_frames:
        how += (
            f" Do so for {student.block_frames} latent frames at a time, attending to the earlier ones through keys "
            "and values that were cached at timestep 0. diffusers has no such sampler; `fvflow generate` has."
        )
    else:
        error = _fitted(student.sigmas)[1]
        how += f" In diffusers, the merged export's scheduler does that, within {error:.1f} of each timestep."
    return {"how": how, "sigmas": student.sigmas, "num_inference_steps": len(student.sigmas), "guidance_scale": 1}


def write_scheduler(export: Path, sigmas: list[float]) -> None:
    """Replace the base model's scheduler by one that noises afresh. Pipelines take no list of sigmas."""
    config = {"_class_name": _SCHEDULER, "stochastic_sampling": True, "shift": _fitted(sigmas)[0]}
    config |= {"shift_terminal": sigmas[-1] if len(sigmas) > 1 else None}
    (export / "scheduler/scheduler_config.json").write_text(json.dumps(config, indent=2))
    index = json.loads((export / INDEX).read_bytes()) | {"scheduler": ["diffusers", _SCHEDULER]}
    (export / INDEX).write_text(json.dumps(index, indent=2))


def _fitted(sigmas: list[float]) -> tuple[float, float]:
    """Return the shift at which that scheduler comes nearest to the sigmas, and its largest error in timesteps."""
    if len(sigmas) < 3:
        return 1.0, 0.0
    # It shifts its lowest level once, spaces the levels evenly, shifts them all, and stretches them to the last sigma.
    levels: NDArray[np.float64] = shifted(1 - np.linspace(0, 1, len(sigmas)) * (1 - shifted(0.001, _SHIFTS)), _SHIFTS)
    stretched = 1 - (1 - levels) * (1 - sigmas[-1]) / (1 - levels[:, -1:])
    errors = 1000 * np.abs(stretched - sigmas).max(axis=1)
    return float(_SHIFTS[errors.argmin(), 0]), float(errors.min())
