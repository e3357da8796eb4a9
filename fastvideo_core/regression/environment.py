"""What this worker computes on and with."""

import platform
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from typing import Any

import torch
from diffusers.utils.constants import DIFFUSERS_ATTN_BACKEND

from fastvideo_core.models.modules import default_device, device_name
from fastvideo_core.models.settings import resolve_precision
from fastvideo_core.regression.evidence import Environment
from fastvideo_core.version import package_version

_LIBRARIES = "accelerate av diffusers numpy peft pillow prefect pyarrow ray tokenizers torch transformers".split()


def this_environment(settings: Iterable[tuple[str, Any]]) -> Environment:
    """`settings` are the names and values of every stage's, of which the precisions count."""
    on_cuda = torch.cuda.is_available()
    precisions = defaultdict(set)
    for name, value in settings:
        if name.endswith("_precision") and value:  # one that is unset is not in earlier baselines' keys
            role = name.rpartition(".")[2].removesuffix("_precision").replace("mixed", "training")
            asked: Any = "fp32" if value == "no" else value
            precisions[role].add(resolve_precision(asked, on_cuda=on_cuda, is_vae=role == "vae"))
    versions = {"fastvideo-flows": package_version(), "python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    if on_cuda:
        versions |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    return Environment(
        device=device_name(default_device()),
        precision=", ".join(f"{role} {'/'.join(sorted(used))}" for role, used in sorted(precisions.items())),
        attention_backend=DIFFUSERS_ATTN_BACKEND,
        versions=versions,
    )
