"""The library behind fvflow. It needs neither Prefect nor Ray.

The names in `__all__` are its public API. They are imported on first use, so that commands which need no tensors
start without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fastvideo_core.version import __version__ as __version__

if TYPE_CHECKING:
    from fastvideo_core.conformance import Conformance as Conformance
    from fastvideo_core.curation.in_process import curate_clips as curate_clips
    from fastvideo_core.curation.scorer import Scorer as Scorer
    from fastvideo_core.curation.settings import CurationSettings as CurationSettings
    from fastvideo_core.curation.summary import CurationSummary as CurationSummary
    from fastvideo_core.dataset.collate import collate as collate
    from fastvideo_core.dataset.parquet import write_rows as write_rows
    from fastvideo_core.dataset.reader import open_dataset as open_dataset
    from fastvideo_core.dataset.rows import build_row as build_row
    from fastvideo_core.dataset.schemas import SCHEMAS as SCHEMAS
    from fastvideo_core.evaluation.comparison.in_process import compare_snapshots as compare_snapshots
    from fastvideo_core.evaluation.comparison.result import ComparisonSummary as ComparisonSummary
    from fastvideo_core.evaluation.comparison.settings import ComparisonSettings as ComparisonSettings
    from fastvideo_core.evaluation.generation.in_process import generate_from_prompts as generate_from_prompts
    from fastvideo_core.evaluation.generation.plan import GenerationSummary as GenerationSummary
    from fastvideo_core.evaluation.generation.settings import GenerationSettings as GenerationSettings
    from fastvideo_core.evaluation.judging.in_process import judge_student as judge_student
    from fastvideo_core.evaluation.judging.result import JudgingSummary as JudgingSummary
    from fastvideo_core.evaluation.judging.settings import JudgingSettings as JudgingSettings
    from fastvideo_core.evaluation.validation import generate_videos as generate_videos
    from fastvideo_core.inputs.entry import Layout as Layout
    from fastvideo_core.inputs.entry import LayoutInput as LayoutInput
    from fastvideo_core.models.family import Family as Family
    from fastvideo_core.packing.dataset import PackedDataset as PackedDataset
    from fastvideo_core.packing.segments import Lazy as Lazy
    from fastvideo_core.packing.segments import Sample as Sample
    from fastvideo_core.packing.segments import Text as Text
    from fastvideo_core.packing.segments import TextTemplate as TextTemplate
    from fastvideo_core.packing.segments import VaeVideo as VaeVideo
    from fastvideo_core.packing.segments import VitVideo as VitVideo
    from fastvideo_core.preprocess.in_process import build_dataset as build_dataset
    from fastvideo_core.preprocess.parts.part import Part as Part
    from fastvideo_core.preprocess.settings import DatasetSettings as DatasetSettings
    from fastvideo_core.preprocess.summaries import BuildSummary as BuildSummary
    from fastvideo_core.sampling.results import ValidationSummary as ValidationSummary
    from fastvideo_core.sampling.results import VideoResult as VideoResult
    from fastvideo_core.sampling.schedule import student_states as student_states
    from fastvideo_core.sampling.video_settings import ValidationSettings as ValidationSettings
    from fastvideo_core.training.forecast import forecast_training as forecast_training
    from fastvideo_core.training.in_process import train_model as train_model
    from fastvideo_core.training.method import Method as Method
    from fastvideo_core.training.methods.flow_matching.objective import FlowMatching as FlowMatching
    from fastvideo_core.training.objective import Example as Example
    from fastvideo_core.training.objective import Objective as Objective
    from fastvideo_core.training.settings import TrainSettings as TrainSettings
    from fastvideo_core.training.summaries import Forecast as Forecast
    from fastvideo_core.training.summaries import TrainSummary as TrainSummary
    from fastvideo_core.training.trainer import Trainer as Trainer

_NAMES_BY_MODULE = {
    "evaluation.comparison.in_process": "compare_snapshots",
    "evaluation.comparison.result": "ComparisonSummary",
    "evaluation.comparison.settings": "ComparisonSettings",
    "conformance": "Conformance",
    "curation.in_process": "curate_clips",
    "curation.scorer": "Scorer",
    "curation.settings": "CurationSettings",
    "curation.summary": "CurationSummary",
    "evaluation.generate": "generate_videos",
    "evaluation.results": "ValidationSummary VideoResult",
    "evaluation.settings": "ValidationSettings",
    "evaluation.generation.in_process": "generate_from_prompts",
    "evaluation.generation.plan": "GenerationSummary",
    "evaluation.generation.settings": "GenerationSettings",
    "evaluation.judging.in_process": "judge_student",
    "evaluation.judging.result": "JudgingSummary",
    "evaluation.judging.settings": "JudgingSettings",
    "dataset.collate": "collate",
    "dataset.reader": "open_dataset",
    "models.family": "Family",
    "packing.dataset": "PackedDataset",
    "packing.segments": "Lazy Sample Text TextTemplate VaeVideo VitVideo",
    "preprocess.parts.part": "Part",
    "preprocess.in_process": "build_dataset",
    "preprocess.settings": "DatasetSettings",
    "preprocess.summaries": "BuildSummary",
    "dataset.parquet": "write_rows",
    "dataset.rows": "build_row",
    "dataset.schemas": "SCHEMAS",
    "sampling.schedule": "student_states",
    "inputs.entry": "Layout LayoutInput",
    "training.forecast": "forecast_training",
    "training.in_process": "train_model",
    "training.method": "Method",
    "training.methods.flow_matching.objective": "FlowMatching",
    "training.objective": "Example Objective",
    "training.settings": "TrainSettings",
    "training.summaries": "Forecast TrainSummary",
    "training.trainer": "Trainer",
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
