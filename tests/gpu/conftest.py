import json
import shutil
from contextlib import nullcontext

import pytest
import torch

from tests.support import cuda as devices
from tests.support import reference


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def cuda(request):
    """Call it for a block in which there is a CUDA device."""
    if request.param == "real":
        devices.needs_gpus(1)
        return lambda: nullcontext(devices.CUDA)
    if torch.cuda.is_available():
        pytest.skip("there is a real CUDA device")
    return devices.simulated_cuda


@pytest.fixture(scope="session")
def two_experts(tmp_path_factory):
    """The tiny model in Wan2.2's layout."""
    model = reference.altered(reference.T2V, tmp_path_factory.mktemp("experts") / "model", "transformer")
    shutil.copytree(reference.T2V / "transformer", model / "transformer_2")
    index = json.loads((model / "model_index.json").read_text())
    index |= {"transformer_2": index["transformer"], "boundary_ratio": 0.875}
    (model / "model_index.json").write_text(json.dumps(index))
    return model
