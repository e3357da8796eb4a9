"""FastVideo 0.2.1's own code, unmodified, in a child process on a CPU.

`make` installs FastVideo and its further needs in folders of their own, and only the child has them on its path: with
torchvision in sight, transformers would resize pictures another way in our process too.
"""

import json
import os
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from functools import partialmethod
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from safetensors.torch import load_file, save_file

_PACKAGES = (Path(sys.prefix, "oracle"), Path(sys.prefix, "fastvideo-needs"))
_PREPROCESS = "fastvideo.pipelines.preprocess.v1_preprocess"
_OFFLINE = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled", "GLOO_SOCKET_IFNAME": "lo"}


def as_arguments(flags: Mapping[str, object]) -> list[str]:
    return [word for name, value in flags.items() for word in (f"--{name}", str(value))]


def run_fastvideo(flags: Mapping[str, object]) -> None:
    """Run FastVideo's `v1_preprocess`, which needs absolute paths.

    It fails on a batch whose captions differ in length, so use a batch size of one. It saves only full files, and only
    after every `flush_frequency` clips: any remaining clips are lost.
    """
    run_beside_fastvideo(_PREPROCESS, as_arguments(flags))


def run_beside_fastvideo(program: str | Path, arguments: Sequence[str]) -> None:
    """Run FastVideo's preprocessing, or a script of ours, in a process where FastVideo is patched to work on a CPU."""
    assert all(folder.is_dir() for folder in _PACKAGES), "run `make test-full` or `make bench`, which install FastVideo"
    with tempfile.TemporaryDirectory() as scratch:
        env = os.environ | _OFFLINE | {"CUDA_VISIBLE_DEVICES": "", "WORLD_SIZE": "1", "RANK": "0", "LOCAL_RANK": "0"}
        env |= {"PYTHONPATH": os.pathsep.join(map(str, _PACKAGES)), "XDG_CACHE_HOME": scratch}
        command = [sys.executable, "-P", __file__, str(program), *arguments]  # -P, or our modules would shadow theirs
        done = subprocess.run(command, env=env, cwd=scratch, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if done.returncode:
        raise RuntimeError(f"{program} failed:\n{done.stdout.decode(errors='replace')[-4000:]}")


def model_for_fastvideo(model: Path, parent: Path, task: str) -> Path:
    """A folder of links to the model's parts, under the name by which FastVideo chooses its pipeline's config."""
    folder = parent / ("Wan2.1-I2V-14B-480P-Diffusers" if task == "i2v" else "Wan2.1-T2V-1.3B-Diffusers")
    folder.mkdir()
    for part in model.iterdir():
        if part.name not in ("scheduler", "image_encoder"):
            (folder / part.name).symlink_to(part)
    # It rejects the newer keys of diffusers' scheduler file. Its rollouts use a scheduler of their own.
    scheduler = json.loads((model / "scheduler/scheduler_config.json").read_text())
    kept = {
        name: value for name, value in scheduler.items() if name not in ("shift_terminal", "sigma_min", "sigma_max")
    }
    (folder / "scheduler").mkdir()
    (folder / "scheduler/scheduler_config.json").write_text(json.dumps(kept))
    if (clip := model / "image_encoder").exists():
        # It knows CLIP's weights only by their published names, whose prefix transformers no longer writes.
        weights = {f"vision_model.{name}": each for name, each in load_file(clip / "model.safetensors").items()}
        (folder / clip.name).mkdir()
        (folder / clip.name / "config.json").symlink_to(clip / "config.json")
        save_file(weights, folder / clip.name / "model.safetensors", metadata={"format": "pt"})
    return folder


def write_merge(captions: Mapping[Path, str]) -> Path:
    """Write FastVideo's merge.txt and annotation file into the clips' folder, and return the path of merge.txt."""
    (folder,) = {clip.parent for clip in captions}
    annotation = [{"path": clip.name, "cap": [caption], **_video_metadata(clip)} for clip, caption in captions.items()]
    (folder / "captions.json").write_text(json.dumps(annotation))
    (folder / "merge.txt").write_text(f"{folder},{folder / 'captions.json'}\n")
    return folder / "merge.txt"


def _video_metadata(clip: Path) -> dict[str, Any]:
    with av.open(str(clip)) as container:
        stream = container.streams.video[0]
        fps = float(stream.average_rate)
        size = {"width": stream.width, "height": stream.height}
        return {"resolution": size, "fps": fps, "duration": stream.frames / fps, "num_frames": stream.frames}


def _read_video(path: str, output_format: str) -> tuple[torch.Tensor, None, dict[str, Any]]:
    """Replace torchvision's `read_video`: decode every frame with PyAV, as uint8 [T, 3, H, W]."""
    assert output_format == "TCHW"
    with av.open(path) as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    return torch.from_numpy(frames).permute(0, 3, 1, 2), None, {}


class _CpuAutocast(torch.autocast):
    def __init__(self, device_type: str, dtype: torch.dtype | None = None, enabled: bool = True, **rest: Any) -> None:
        super().__init__("cpu", dtype, enabled and dtype != torch.float32, **rest)


def _shim_torch() -> None:
    # PyPI's torchvision is built for CUDA. Beside a CPU's torch, its import fails on these two missing operators.
    if torch.version.cuda is None:
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
    import torchvision

    torchvision.io.read_video = _read_video
    torch.autocast = _CpuAutocast
    # In place of torchrun, whose store would listen on every interface.
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)


def _shim_fastvideo() -> None:
    from fastvideo import platforms
    from fastvideo.distributed import get_local_torch_device
    from fastvideo.platforms.cpu import CpuPlatform

    CpuPlatform.get_attn_backend_cls = lambda *_: "fastvideo.attention.backends.sdpa.SDPABackend"
    platforms._current_platform = CpuPlatform()
    # Without CUDA it answers "mps". Many modules have imported it by name already, so the function itself must change.
    get_local_torch_device.__code__ = (lambda: torch.device("cpu")).__code__


def _shim_clip_depth(model: Path) -> None:
    """FastVideo runs 31 layers, meaning all but the last of Wan's 32. The benchmarks' CLIP is shallower."""
    from fastvideo.configs.models.encoders import CLIPVisionConfig

    config = model / "image_encoder/config.json"
    if config.exists() and (layers := json.loads(config.read_text())["num_hidden_layers"]) != 32:
        CLIPVisionConfig.__init__ = partialmethod(CLIPVisionConfig.__init__, num_hidden_layers_override=layers - 1)


if __name__ == "__main__":
    _shim_torch()
    _shim_fastvideo()
    if (target := sys.argv.pop(1)) == _PREPROCESS:
        _shim_clip_depth(Path(sys.argv[sys.argv.index("--model_path") + 1]))
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(target, run_name="__main__")
