"""The checks of torch, the GPUs, the disks and the storage in `fvflow doctor`.

Each check returns a line on what it found, or raises an error that names a remedy.
"""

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
from torch.multiprocessing.spawn import ProcessException, start_processes

from fastvideo_core.errors import WorkError
from fastvideo_core.files.backoff import describe_error, storage_errors
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.locations import is_local
from fastvideo_core.files.storage import Storage, nearest_existing
from fastvideo_core.models.devices import device_name, relative_error
from fastvideo_core.process.hardware import has_cuda, host_memory
from fastvideo_core.process.scratch import ScratchFolder
from fastvideo_core.summary import format_bytes, format_count

log = logging.getLogger(__name__)

_MATRIX_SIDE = 4096
_TIMED_PRODUCTS = 50
_SHARED_MEMORY = Path("/dev/shm")
_MIN_FREE_BYTES = 1 << 30  # about a shard, and what NCCL's buffers take on eight GPUs
_ALL_REDUCE_VALUES = 1 << 22
_ALL_REDUCE_ROUNDS = 5
_TIMEOUT = 180  # seconds, for the sum across ranks
_NCCL_REMEDY = "Run again with NCCL_DEBUG=WARN for the cause. If GPUs cannot reach each other, set NCCL_P2P_DISABLE=1."
_TRIAL_FILE_BYTES = 8 << 20


def check_torch() -> str:
    found = f"torch {torch.__version__}, Python {platform.python_version()}, {format_bytes(host_memory())} of memory"
    if not has_cuda():
        return f"{found}; no GPU, so the work would run on {device_name(torch.device('cpu'))}"
    driver = "unknown"
    if shutil.which("nvidia-smi"):
        command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"]
        driver = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False).stdout.strip()
    return f"{found}; driver {driver}, CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"


def check_gpu(index: int) -> str:
    """Compare a matrix product in bf16 with the CPU's, and time it."""
    device = torch.device("cuda", index)
    values = torch.randn(_MATRIX_SIDE, _MATRIX_SIDE).bfloat16()
    free, total = torch.cuda.mem_get_info(device)
    on_device = values.to(device)
    if relative_error([(on_device @ on_device)[:64].cpu()], [values[:64].float() @ values.float()]) > 0.01:
        raise WorkError(f"{device_name(device)} multiplies matrices wrongly. Hide it with CUDA_VISIBLE_DEVICES.")
    started = time.perf_counter()
    for _ in range(_TIMED_PRODUCTS):
        on_device @ on_device
    torch.cuda.synchronize(device)
    rate = 2 * _MATRIX_SIDE**3 * _TIMED_PRODUCTS / (time.perf_counter() - started) / 1e12
    if total - free > 2 * _MIN_FREE_BYTES:
        log.warning("Something else holds %s of GPU %d. Give --gpu-memory to train.", format_bytes(total - free), index)
    return f"{device_name(device)}, {format_bytes(free)} of {format_bytes(total)} free, {rate:.0f} TFLOP/s in bf16"


def check_disks(cache: Cache) -> str:
    found = []
    for folder, remedy in ((Path(tempfile.gettempdir()), "Set TMPDIR"), (cache.root, "Set --cache-dir")):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise WorkError(f"Cannot write in {folder} ({error.strerror}). {remedy} to another folder.") from None
        free = shutil.disk_usage(folder).free
        if free < _MIN_FREE_BYTES:
            raise WorkError(f"{folder} has only {format_bytes(free)} free. {remedy} to a folder on a larger disk.")
        found.append(f"{format_bytes(free)} free in {folder}")
    return ", ".join(found)


def check_shared_memory(gpus: int) -> str:
    if not _SHARED_MEMORY.exists():
        return f"there is no {_SHARED_MEMORY}"
    free = shutil.disk_usage(_SHARED_MEMORY).free
    found = f"{format_bytes(free)} free in {_SHARED_MEMORY}"
    if free < _MIN_FREE_BYTES and gpus > 1:
        raise WorkError(f"There is {found}, and NCCL needs more. Start the container with --shm-size 8g.")
    return found


def check_collective(gpus: int) -> str:
    """Sum a tensor across processes, as training's ranks do: one on each GPU, or two on the CPU."""
    ranks = gpus or 2
    backend = "nccl" if gpus else "gloo"
    with ScratchFolder() as scratch:
        group = start_processes(_time_all_reduce, (ranks, backend, scratch), ranks, join=False)
        deadline = time.time() + _TIMEOUT
        try:
            while not group.join(1):
                if time.time() > deadline:
                    raise WorkError(f"A sum across {ranks} ranks did not end in {_TIMEOUT} s. {_NCCL_REMEDY}")
        except ProcessException as error:
            cause = str(error).strip().splitlines()[-1]
            raise WorkError(f"A sum across {ranks} ranks failed ({cause}). {_NCCL_REMEDY}") from None
        finally:
            for process in group.processes:
                process.kill()
        seconds = float(Path(scratch, "seconds").read_text())
    rate = 4 * _ALL_REDUCE_VALUES / seconds
    return f"{backend} adds up {format_bytes(rate)} a second across {format_count(ranks, 'rank')}"


def _time_all_reduce(rank: int, ranks: int, backend: str, scratch: Path) -> None:
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")
    device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, f"file://{scratch}/ranks", world_size=ranks, rank=rank)
    times = []
    for _ in range(_ALL_REDUCE_ROUNDS):
        values = torch.full([_ALL_REDUCE_VALUES], rank + 1.0, device=device)
        started = time.perf_counter()
        dist.all_reduce(values)
        if not values.eq(ranks * (ranks + 1) / 2).all():
            raise ArithmeticError("the sum is wrong")
        times.append(time.perf_counter() - started)
    if rank == 0:
        Path(scratch, "seconds").write_text(str(min(times)))
    dist.destroy_process_group()


def check_store(location: str) -> str:
    """Try each operation that datasets and training runs need from their storage."""
    if is_local(location):  # use the nearest folder that exists, so that no new one is left behind
        location = str(nearest_existing(location))
    storage = Storage(location)
    data = secrets.token_bytes(_TRIAL_FILE_BYTES)
    operation = "list"
    first, second = (f".doctor-{secrets.token_hex(8)}" for _ in range(2))
    try:
        storage.children()
        operation = "write"
        started = time.perf_counter()
        storage.write(first, data)
        operation = "read"
        written_at = time.perf_counter()
        is_same = storage.read(first) == data
        read_at = time.perf_counter()
        operation = "copy and delete"
        storage.move(first, second)
        is_listed = {first, second}.intersection(storage.children()) == {second}
        storage.delete(second)
        storage.check_conditional_writes(first)
    except storage_errors() as error:
        remedy = "Allow listing, reading, writing and deleting there."
        raise WorkError(f"Cannot {operation} in {location} ({describe_error(error)}). {remedy}") from None
    if not (is_same and is_listed):
        raise WorkError(f"{location} does not show what was just written there. Use a store that is consistent.")
    room = f"{format_bytes(shutil.disk_usage(location).free)} free" if storage.local else "conditional writes hold"
    write_rate = format_bytes(int(_TRIAL_FILE_BYTES / (written_at - started)))
    read_rate = format_bytes(int(_TRIAL_FILE_BYTES / (read_at - written_at)))
    return f"writes {write_rate}/s and reads {read_rate}/s; {room}"
