"""The library behind fvflow. It needs neither Prefect nor Ray.

The names in `__all__` are its public API. They are imported on first use, so that commands which need no tensors
start without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fastvideo_core.version import __version__ as __version__

if TYPE_CHECKING:
    from fastvideo_core.loading.collate import collate
    from fastvideo_core.loading.dataset import open_dataset
    from fastvideo_core.packing.dataset import PackedDataset
    from fastvideo_core.packing.segments import Lazy, Sample, Text, TextTemplate, VaeVideo, VitVideo
    from fastvideo_core.records.parquet import write_rows
    from fastvideo_core.records.rows import build_row
    from fastvideo_core.records.schemas import SCHEMAS
    from fastvideo_core.rollout.schedule import student_states

__all__ = [
    "SCHEMAS",
    "Lazy",
    "PackedDataset",
    "Sample",
    "Text",
    "TextTemplate",
    "VaeVideo",
    "VitVideo",
    "build_row",
    "collate",
    "open_dataset",
    "student_states",
    "write_rows",
]

_MODULES = {
    "SCHEMAS": "records.schemas",
    "Lazy": "packing.segments",
    "PackedDataset": "packing.dataset",
    "Sample": "packing.segments",
    "Text": "packing.segments",
    "TextTemplate": "packing.segments",
    "VaeVideo": "packing.segments",
    "VitVideo": "packing.segments",
    "build_row": "records.rows",
    "collate": "loading.collate",
    "open_dataset": "loading.dataset",
    "student_states": "rollout.schedule",
    "write_rows": "records.parquet",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
