"""A sum across processes, as training's ranks make it: one on each GPU, or two on the CPU."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException, start_processes

from fastvideo_core.errors import WorkError
from fastvideo_core.process.scratch import ScratchFolder

_VALUES, _ROUNDS, _SECONDS = 1 << 22, 5, 180
_REMEDY = "Run again with NCCL_DEBUG=WARN for the cause. Where GPUs cannot reach each other, set NCCL_P2P_DISABLE=1."


def check_collective(gpus: int) -> str:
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
