from contextlib import nullcontext

import pytest
import torch

from tests.support import cuda as devices


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def cuda(request):
    """Call it for a block in which there is a CUDA device."""
    if request.param == "real":
        devices.needs_gpus(1)
        return lambda: nullcontext(devices.CUDA)
    if torch.cuda.is_available():
        pytest.skip("there is a real CUDA device")
    return devices.simulated_cuda
