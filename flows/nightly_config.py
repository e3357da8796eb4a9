"""The nightly's cases, from the user's config or else the tiny ones."""

from pathlib import Path
from typing import Any, Self

from fastvideo_core.config.file import read_config
from fastvideo_core.config.settings import Settings
from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.nightly.cases import DISTILLED, ROLLOUT, TRAINED, NightlyCase, tiny_cases
from fastvideo_core.evaluation.nightly.evidence import Tolerances
from fastvideo_core.files.locations import join
from fastvideo_core.models.families import open_model
from fastvideo_core.preprocess.parts.tasks import check_task
from flows.checks import check_distillation, check_pipeline
from flows.distill_settings import DistillSettings
from flows.settings import NightlySettings, PipelineSettings, PreprocessSettings
from tasks.settings import ClusterSettings

_TASKS = {"t2v": "t2v", "i2v": "i2v", ROLLOUT: "ode_trajectory"}
_NAMES = (*_TASKS, *DISTILLED)
_CHOSEN_FOR_THE_USER = ("output_dir", "data_path", "ray_address")


class NightlyConfig(Settings):
    """The settings of each case that the nightly runs, and its tolerances."""

    t2v: PipelineSettings | None = None
    i2v: PipelineSettings | None = None
    rollout: PreprocessSettings | None = None
    dmd: DistillSettings | None = None
    self_forcing: DistillSettings | None = None
    tolerances: Tolerances = Tolerances()

    @classmethod
    def of(cls, settings: NightlySettings, work: str) -> Self:
        """Read the config, with every output below `work`, which is new, so that nothing is reused or resumed."""
        values = read_config(Path(settings.config), cls) if settings.config else {}
        if not values.keys() & _NAMES:
            values |= tiny_cases(join(work, "clips"))
        cluster = settings.model_dump(include=set(ClusterSettings.model_fields), exclude_none=True)
        for name in values.keys() & _NAMES:
            _check_case(name, values[name])
            values[name] = cluster | values[name] | _fixed_settings(name, values[name], join(work, name))
        return cls.parse(values)

    @property
    def names(self) -> list[str]:
        return [name for name in _NAMES if getattr(self, name)]

    @property
    def trained(self) -> dict[str, PipelineSettings]:
        return {name: stages for name in TRAINED if (stages := getattr(self, name))}

    def check(self, name: str) -> None:
        """Refuse what the case's config shows to be wrong, so that no other case runs in vain."""
        case = getattr(self, name)
        first = case.train if name in TRAINED else case
        model = open_model(first.model_path, first.cache)
        if name == ROLLOUT:
            check_task(case.preprocess_task, model)
        elif name in DISTILLED:
            check_distillation(case, model)
        else:
            check_pipeline(case, model)

    def reads(self, location: str) -> bool:
        datasets = [self.rollout, *(stages.preprocess for stages in self.trained.values())]
        return any(location in dataset.input for dataset in datasets if dataset)

    def case(self, name: str, validation_seconds: float | None = None) -> NightlyCase:
        stages = getattr(self, name)
        if name == ROLLOUT:
            return NightlyCase(name, _flat(preprocess=stages))
        if name in DISTILLED:
            return NightlyCase(name, _flat(**stages.datasets, **stages.runs, judge=stages.judge))
        settings = _flat(preprocess=stages.preprocess, train=stages.train, validation=stages.validation)
        return NightlyCase(name, settings, stages.validation.min_ssim, validation_seconds)


def _check_case(name: str, case: Any) -> None:
    if not isinstance(case, dict):
        raise RequestError(f"'{name}' in the nightly's config must hold keys and values, indented below it.")
    for section in (case, *(value for value in case.values() if isinstance(value, dict))):
        if chosen := [key for key in section if Settings.field_name(str(key)) in _CHOSEN_FOR_THE_USER]:
            raise RequestError(
                f"Remove {chosen[0]} from '{name}' in the nightly's config. Every run starts from scratch in a new "
                "folder below --output-dir, on the Ray of --ray-address."
            )


def _fixed_settings(name: str, case: dict[str, Any], folder: str) -> dict[str, Any]:
    """Return what a case's name decides: its folder, and its task or its objective."""
    if name == ROLLOUT:
        return {"output_dir": join(folder, "dataset"), "preprocess_task": _TASKS[name]}
    fixed: dict[str, Any] = {"output_dir": folder}
    train = case.get("train") or {}
    preprocess = case.get("preprocess")
    if name in DISTILLED and isinstance(train, dict):
        fixed["train"] = train | {"objective": name}
    if name in TRAINED and isinstance(preprocess, dict):
        has_both_ends = name == "i2v" and preprocess.get("preprocess_task") == "flf2v"
        fixed["preprocess"] = preprocess | {"preprocess_task": "flf2v" if has_both_ends else _TASKS[name]}
    return fixed


def _flat(**stages: Settings) -> dict[str, Any]:
    dumps = {stage: settings.model_dump(mode="json", exclude={"ray_address"}) for stage, settings in stages.items()}
    return {f"{stage}.{name}": value for stage, dump in dumps.items() for name, value in dump.items()}
