"""Loads one component of a model, by the same code for every size."""

import gc
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors import SafetensorError

from fastvideo_core.errors import RequestError
from fastvideo_core.models.architecture import check_keys, checked_tensors
from fastvideo_core.models.model import Model
from fastvideo_core.models.settings import Precision
from fastvideo_core.models.weight_headers import stored_tensors

DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

for _library in (diffusers, transformers):
    _library.utils.logging.disable_progress_bar()


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def device_name(device: torch.device) -> str:
    """Name a GPU, or a CPU with the instructions that torch uses on it, which decide its speed and rounding."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            name = match[1]
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def is_out_of_memory(error: BaseException) -> bool:
    """Recognise torch's error, and also those of the CPU's allocator and of CUDA's libraries."""
    signs = ("can't allocate memory", "out of memory", "_STATUS_ALLOC_FAILED")
    is_told = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return is_told or isinstance(error, torch.OutOfMemoryError | MemoryError)


def release_memory() -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()


def free_bytes(device: torch.device) -> int:
    """Return what this process could still allocate on a GPU."""
    (free, total), share = torch.cuda.mem_get_info(device), torch.cuda.get_per_process_memory_fraction(device.index)
    allowed = min(free + torch.cuda.memory_reserved(device), share * total)
    return int(allowed) - torch.cuda.memory_allocated(device)


def empty_transformer(model: Model, component: str, device: torch.device | str = "meta") -> Any:
    """Build diffusers' transformer from its config, without loading its weights."""
    with torch.device(device):
        return getattr(diffusers, model.index[component][-1]).from_config(model.configs[component])


def load_scheduler(model: Model) -> Any:
    name = model.index["scheduler"][1]
    if not hasattr(diffusers, name):
        raise RequestError(
            f"The scheduler of {model.name} is a {name}, which diffusers does not have. Use a model whose scheduler "
            "is one of diffusers'."
        )
    return getattr(diffusers, name).from_pretrained(model.fetch(["scheduler"]) / "scheduler")


def load_module(model: Model, component: str, precision: Precision, device: torch.device, name: str = "") -> Any:
    """Load a component, frozen and in evaluation mode, as the class of this `name` or else of the model's index."""
    library, indexed = model.index[component]
    module_class = getattr(transformers if library == "transformers" else diffusers, name or indexed)
    options: dict[str, Any] = {"torch_dtype": DTYPES[precision]}
    folder = model.fetch([component]) / component
    if library == "transformers":
        # It renames keys as it loads them, so only its report tells which are missing, misshapen or left over.
        stored_tensors(model, component, folder)
        # On a GPU, it would swap layers for kernels that it fetches from the Hub.
        options = {"dtype": DTYPES[precision], "use_kernels": False, "ignore_mismatched_sizes": True}
    else:
        checked_tensors(model, component, folder)
    if component != "vae" and device.type == "cuda":  # or each worker would hold it in host memory
        options["device_map"] = device
    try:
        with fitting(component, precision):
            module, report = module_class.from_pretrained(
                folder, use_safetensors=True, local_files_only=True, output_loading_info=True, **options
            )
    except RequestError:
        raise
    except (OSError, SafetensorError, ValueError) as error:
        raise RequestError(f"Cannot load {folder} ({error}). Download the model again.") from None
    check_keys(
        component,
        folder,
        missing=report["missing_keys"],
        misshapen=[key for key, *_ in report["mismatched_keys"]],
        unexpected=report["unexpected_keys"] if library == "transformers" else (),
    )
    with fitting(component, precision):
        module.to(device)
    return module.eval().requires_grad_(False)


@contextmanager
def fitting(component: str, precision: Precision) -> Iterator[None]:
    """Explain it if the GPU runs out of memory while a component is put on it."""
    try:
        yield
    except torch.OutOfMemoryError:  # a smaller batch would not help
        raise RequestError(
            f"The {component} does not fit the GPU in {precision}. Use a lower precision, a larger "
            "--gpus-per-worker, or a GPU with more free memory."
        ) from None
