"""The library beside plain loops, on CUDA if there is one: `python -m benchmarks.models [CASE]...`.

It needs only `fastvideo_core`. A GPU gets the full models and frames, and a CPU fewer layers and smaller frames.
"""

import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import encoding, reading, training, wan
from benchmarks.race import DEVICE, ON_CUDA, race
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.model import open_model
from fastvideo_core.models.modules import release_memory
from fastvideo_core.models.settings import resolve_precision
from fastvideo_core.models.vae import Vae


def vae_memory(root: Path, _: wan.Scale) -> None:
    """At 480x832, for the tiny VAE unless there is a GPU: Wan's own would take a CPU half an hour."""
    model = open_model(str(root / "model") if ON_CUDA else "tiny", Cache(str(root / "cache")))
    precision = resolve_precision("auto", on_cuda=ON_CUDA, is_vae=True)
    vae, frames = Vae(model, precision, DEVICE, "auto"), torch.randint(256, (1, 77, 3, 480, 832), dtype=torch.uint8)
    print(f"VAE memory at 480x832, with {vae.convolutions} convolutions:")
    ways = {f"{count} frames": lambda _, count=count: vae.encode(frames[:, :count]) for count in (33, 77)}
    for name, result in race(ways | {"condition": lambda _: vae.encode_condition(frames[:, 0], 77)}, 1).items():
        print(f"  {name}: {result.peak_mb:.0f} MB, {result.seconds:.1f} s", flush=True)


CASES = (
    encoding.preprocessing,
    encoding.text,
    reading.decoding,
    reading.rows,
    encoding.rollout,
    encoding.solvers,
    training.step,
    training.training_memory,
    training.packing,
    vae_memory,
)


def main(names: list[str]) -> None:
    by_name = {case.__name__: case for case in CASES}
    if unknown := set(names) - by_name.keys():
        sys.exit(f"There is no case {min(unknown)}. Choose from {', '.join(by_name)}.")
    scale = wan.FULL if ON_CUDA else wan.SMALL
    print(f"On {torch.cuda.get_device_name() if ON_CUDA else f'{torch.get_num_threads()} CPU threads'}: {scale}.")
    with tempfile.TemporaryDirectory() as scratch:
        wan.save_model(Path(scratch, "model"), scale)
        for name in names or by_name:
            by_name[name](Path(scratch), scale)
            release_memory()


if __name__ == "__main__":
    main(sys.argv[1:])
