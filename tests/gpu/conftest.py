"""The `cuda` fixture, which runs a test on a simulated CUDA device and on a real one."""

from contextlib import nullcontext

import pytest
import torch

from tests.support import cuda as devices


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def cuda(request):
    """Return a context manager factory. Inside `with cuda() as device`, a CUDA device is available."""
    if request.param == "real":
        devices.needs_gpus(1)
        return lambda: nullcontext(devices.CUDA)
    if torch.cuda.is_available():
        pytest.skip("there is a real CUDA device")
    return devices.simulated_cuda
