"""Tests reading a checkpoint's index as Python 3.11.2, which Debian 12 has, pickles it."""

import io
import pickle

import pytest
import torch
from torch.distributed.checkpoint.metadata import _MEM_FORMAT_ENCODING

from fastvideo_core.training.saving.checkpoints import _IndexUnpickler


def load_attribute(owner, name):
    class ByName:
        def __reduce__(self):
            return getattr, (owner, name)

    return _IndexUnpickler(io.BytesIO(pickle.dumps(ByName()))).load()


def test_enum_member_that_was_pickled_by_name_is_read():
    member = _MEM_FORMAT_ENCODING.TORCH_CONTIGUOUS_FORMAT
    assert load_attribute(_MEM_FORMAT_ENCODING, member.name) is member


@pytest.mark.parametrize(("owner", "name"), [(torch.Size, "numel"), (_MEM_FORMAT_ENCODING, "__init__")])
def test_any_other_attribute_is_refused(owner, name):
    with pytest.raises((pickle.UnpicklingError, KeyError)):
        load_attribute(owner, name)
