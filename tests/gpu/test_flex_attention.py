"""Tests compiled flex attention on a real GPU against dense masks on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention

from fastvideo_core.models.devices import default_device
from fastvideo_core.packing.pack import Splits
from tests.support import cuda

pytestmark = pytest.mark.gpu


def test_compiled_flex_attention_applies_the_mask_of_each_packed_sequence():
    cuda.needs_gpus(1)
    device = default_device()
    attend = torch.compile(flex_attention)
    query_key_value = torch.randn(3, 1, 2, 400, 32, generator=torch.Generator().manual_seed(0))
    for splits in (
        Splits((300, 70), (20, 150, 130, 70), ("causal", "noise", "full", "full")),
        Splits((50, 350), (50, 200, 150), ("noise", "causal", "noise")),
    ):
        padded = splits.padded(400)
        expected = F.scaled_dot_product_attention(*query_key_value, torch.block_diag(*padded.dense_masks()))
        ours = attend(*query_key_value.to(device), block_mask=padded.block_mask(device))
        torch.testing.assert_close(ours.cpu(), expected, atol=2e-3, rtol=0)
