"""Checks of torch, the GPUs, the disks and the store. Each returns what it found, or raises."""

import logging
import os
import platform
import secrets
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from rich.filesize import decimal
from torch.multiprocessing.spawn import ProcessException, start_processes

from fastvideo_core.errors import WorkError
from fastvideo_core.files.backoff import describe_error, storage_errors
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.locations import is_local
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.devices import device_name, relative_error
from fastvideo_core.process.hardware import has_cuda, host_memory
from fastvideo_core.process.scratch import ScratchFolder

log = logging.getLogger(__name__)

_SIDE, _PRODUCTS = 4096, 50
_SHARED = Path("/dev/shm")
_LEAST_BYTES = 10**9  # about a shard, and what NCCL's buffers take on eight GPUs
_VALUES, _ROUNDS, _SECONDS = 1 << 22, 5, 180
_REMEDY = "Run again with NCCL_DEBUG=WARN for the cause. Where GPUs cannot reach each other, set NCCL_P2P_DISABLE=1."
_TRIAL_FILE_BYTES = 8 << 20


def check_torch() -> str:
    found = f"torch {torch.__version__}, Python {platform.python_version()}, {decimal(host_memory())} of memory"
    if not has_cuda():
        return f"{found}; no GPU, so the work would run on {device_name(torch.device('cpu'))}"
    driver = "unknown"
    if shutil.which("nvidia-smi"):
        asked = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"]
        driver = subprocess.run(asked, capture_output=True, text=True, timeout=60, check=False).stdout.strip()
    return f"{found}; driver {driver}, CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"


def check_gpu(index: int) -> str:
    """Compare a matrix product in bf16 with the CPU's, and time it."""
    device, values = torch.device("cuda", index), torch.randn(_SIDE, _SIDE).bfloat16()
    free, total = torch.cuda.mem_get_info(device)
    on_device = values.to(device)
    if relative_error([(on_device @ on_device)[:64].cpu()], [values[:64].float() @ values.float()]) > 0.01:
        raise WorkError(f"{device_name(device)} multiplies matrices wrongly. Hide it with CUDA_VISIBLE_DEVICES.")
    started = time.perf_counter()
    for _ in range(_PRODUCTS):
        on_device @ on_device
    torch.cuda.synchronize(device)
    rate = 2 * _SIDE**3 * _PRODUCTS / (time.perf_counter() - started) / 1e12
    if total - free > 2 * _LEAST_BYTES:
        log.warning("Something else holds %s of GPU %d. Give --gpu-memory to train.", decimal(total - free), index)
    return f"{device_name(device)}, {decimal(free)} of {decimal(total)} free, {rate:.0f} TFLOP/s in bf16"


def check_disks(cache: Cache) -> str:
    found = []
    for folder, remedy in ((Path(tempfile.gettempdir()), "Set TMPDIR"), (cache.root, "Set --cache-dir")):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise WorkError(f"Cannot write in {folder} ({error.strerror}). {remedy} to another folder.") from None
        if (free := shutil.disk_usage(folder).free) < _LEAST_BYTES:
            raise WorkError(f"{folder} has only {decimal(free)} free. {remedy} to a folder on a larger disk.")
        found.append(f"{decimal(free)} free in {folder}")
    return ", ".join(found)


def check_shared_memory(gpus: int) -> str:
    if not _SHARED.exists():
        return f"there is no {_SHARED}"
    found = f"{decimal(free := shutil.disk_usage(_SHARED).free)} free in {_SHARED}"
    if free < _LEAST_BYTES and gpus > 1:
        raise WorkError(f"There is {found}, and NCCL needs more. Start the container with --shm-size 8g.")
    return found


def check_collective(gpus: int) -> str:
    """Sum a tensor across processes, as training's ranks do: one on each GPU, or two on the CPU."""
    ranks, backend = gpus or 2, "nccl" if gpus else "gloo"
    with ScratchFolder() as scratch:
        group, deadline = start_processes(_rank, (ranks, backend, scratch), ranks, join=False), time.time() + _SECONDS
        try:
            while not group.join(1):
                if time.time() > deadline:
                    raise WorkError(f"A sum across {ranks} ranks did not end in {_SECONDS} s. {_REMEDY}")
        except ProcessException as error:
            cause = str(error).strip().splitlines()[-1]
            raise WorkError(f"A sum across {ranks} ranks failed ({cause}). {_REMEDY}") from None
        finally:
            for process in group.processes:
                process.kill()
        seconds = float(Path(scratch, "seconds").read_text())
    return f"{backend} adds up {4 * _VALUES / seconds / 1e9:.2g} GB a second across {ranks} rank{'s' * (ranks > 1)}"


def _rank(rank: int, ranks: int, backend: str, scratch: Path) -> None:
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")
    device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, f"file://{scratch}/ranks", world_size=ranks, rank=rank)
    times = []
    for _ in range(_ROUNDS):
        values, started = torch.full([_VALUES], rank + 1.0, device=device), time.perf_counter()
        dist.all_reduce(values)
        if not values.eq(ranks * (ranks + 1) / 2).all():
            raise ArithmeticError("the sum is wrong")
        times.append(time.perf_counter() - started)
    if rank == 0:
        Path(scratch, "seconds").write_text(str(min(times)))
    dist.destroy_process_group()


def check_store(location: str) -> str:
    """Try all that datasets and training runs ask of their storage."""
    if is_local(location):  # so that no folder is left behind
        location = str(next(path for path in (Path(location), *Path(location).parents) if path.exists()))
    storage, data, doing = Storage(location), secrets.token_bytes(_TRIAL_FILE_BYTES), "list"
    first, second = (f".doctor-{secrets.token_hex(8)}" for _ in range(2))
    try:
        storage.children()
        doing, started = "write", time.perf_counter()
        storage.write(first, data)
        doing, written = "read", time.perf_counter()
        is_same, read = storage.read(first) == data, time.perf_counter()
        doing = "copy and delete"
        storage.move(first, second)
        is_listed = {first, second}.intersection(storage.children()) == {second}
        storage.delete(second)
        storage.check_conditional_writes(first)
    except storage_errors() as error:
        raise WorkError(
            f"Cannot {doing} in {location} ({describe_error(error)}). Allow listing, reading, writing and deleting there."
        ) from None
    if not (is_same and is_listed):
        raise WorkError(f"{location} does not show what was just written there. Use a store that is consistent.")
    room = f"{decimal(shutil.disk_usage(location).free)} free" if storage.local else "conditional writes hold"
    rates = (decimal(int(_TRIAL_FILE_BYTES / seconds)) for seconds in (written - started, read - written))
    return "writes {}/s and reads {}/s; ".format(*rates) + room
