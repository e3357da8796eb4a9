"""What this worker computes on and with."""

import platform
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from typing import Any

import torch
from diffusers.utils.constants import DIFFUSERS_ATTN_BACKEND

from fastvideo_core.evaluation.nightly.evidence import Environment
from fastvideo_core.models.defaults import resolve_precision
from fastvideo_core.models.devices import default_device, device_name
from fastvideo_core.version import package_version

_LIBRARIES = "accelerate av diffusers numpy peft pillow prefect pyarrow ray tokenizers torch transformers".split()
# The settings in a baseline's key, and the word for each there. One more with a default would orphan every baseline.
_ROLES = {
    "base_precision": "base",
    "dit_precision": "dit",
    "image_encoder_precision": "image_encoder",
    "mixed_precision": "training",
    "text_encoder_precision": "text_encoder",
    "transformer_precision": "transformer",
    "vae_precision": "vae",
}


def this_environment(settings: Iterable[tuple[str, Any]]) -> Environment:
    """Describe this worker. `settings` are every stage's, as (stage.name, value), and give the precisions."""
    on_cuda = torch.cuda.is_available()
    precisions = defaultdict(set)
    for name, value in settings:
        if (role := _ROLES.get(name.rpartition(".")[2])) and value:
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
