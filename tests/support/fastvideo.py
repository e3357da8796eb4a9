"""FastVideo 0.2.1's own parquet reader, which `make` installs without its dependencies as an oracle."""

import importlib.util
import logging
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

ROOT = Path(sys.prefix, "oracle", "fastvideo")


def _stand_in(name, **attributes):
    sys.modules[name] = module = ModuleType(name)
    vars(module).update(attributes)


def _load(name):
    spec = importlib.util.spec_from_file_location(
        f"fastvideo.{name}", ROOT.joinpath(*name.split(".")).with_suffix(".py")
    )
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_reader():
    """Return FastVideo's schema module and its map-style dataset class."""
    assert ROOT.is_dir(), "run `make test`, which installs FastVideo's reader"
    group = SimpleNamespace(barrier=lambda: None)
    _stand_in("fastvideo.platforms", current_platform=None)
    _stand_in("fastvideo.logger", init_logger=logging.getLogger)
    sizes = {"get_sp_world_size": lambda: 1, "get_world_size": lambda: 1, "get_world_rank": lambda: 0}
    _stand_in("fastvideo.distributed", get_world_group=lambda: group, **sizes)
    _load("dataset.utils")
    return _load("dataset.dataloader.schema"), _load("dataset.parquet_dataset_map_style").LatentsParquetMapStyleDataset
