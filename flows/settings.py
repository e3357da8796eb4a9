"""The parameters of each flow."""

import copy
import os
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, GetJsonSchemaHandler, NonNegativeInt, PositiveInt, model_validator

from fastvideo_core.config.flags import ONE_VALUE_PER_FLAG
from fastvideo_core.config.settings import Location, Name, Settings
from fastvideo_core.curation.settings import CurationSettings
from fastvideo_core.dataset.recovery import stored_request
from fastvideo_core.evaluation.command_settings import ComparisonSettings, GenerationSettings, JudgingSettings
from fastvideo_core.evaluation.output_folders import COMPARISON_STORE
from fastvideo_core.files.locations import absolute, join
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.families.settings import ModelSettings
from fastvideo_core.preprocess.settings import DatasetSettings
from fastvideo_core.sampling.video_settings import ValidationSettings
from fastvideo_core.training.settings import TrainSettings
from tasks.settings import (
    ClusterSettings,
    RaySettings,
    ShardSettings,
    allow_single_values,
    fields_of,
    fold_form,
    unfold_form,
)


class StagedSettings(ClusterSettings, ModelSettings):
    """Settings whose top level reaches each stage."""

    stages: ClassVar[Mapping[str, type[Settings]]]  # by section

    output_dir: Location

    @property
    def stages_in_order(self) -> dict[str, Settings]:
        """The settings of each stage that runs, by its name in the summary."""
        raise NotImplementedError

    @property
    def input_models(self) -> list[str]:
        """The paths of the models that the stages use and do not make themselves."""
        raise NotImplementedError

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        """Ask only once for what the stages inherit, and fill in no default that would override it."""
        schema = super().__get_pydantic_json_schema__(core_schema, handler)
        for name in cls.stages:
            field = schema["properties"][name]
            stage = copy.deepcopy(handler.resolve_ref_schema(field.get("anyOf", [field])[0]))
            fields = fields_of(stage)
            hidden = fields.keys() & {*cls.model_fields, "data_path", "dry_run", "run"}
            for key in hidden | (fields.keys() & cls.chained_keys(name)):
                fields[key].pop("default", None)
            stage["required"] = [key for key in stage["required"] if key not in hidden | cls.chained_keys(name)]
            main = [key for key in ("input", *cls.shown_keys(name)) if key in fields]
            main = [key for key in main if key != "validation_dataset_file" or name == "preprocess"]
            own = {key: value for key, value in field.items() if key != "$ref"} | {"title": name}
            form = allow_single_values(fold_form(stage, main, hidden))
            if "anyOf" in field:
                choices = [{"type": "null", "title": "No"}, form | {"title": "Yes"}]
                choices += [{"type": "boolean", "title": "With defaults"}] if name == "compare" else []
                schema["properties"][name] = own | {"anyOf": choices}
            else:
                schema["properties"][name] = form | own
        schema["required"] = ["model_path", "output_dir"]
        schema.update(fold_form(schema, cls.main_flags))
        return schema

    @classmethod
    def chained_keys(cls, section: str) -> set[str]:
        """Name the keys that a section may get from another."""
        return {"objective", "block_frames"} | ({"input"} if section == "preprocess" else set())

    @classmethod
    def shown_keys(cls, section: str) -> tuple[str, ...]:
        return cls.stages[section].main_flags


class Sections:
    """The values of a config, while its sections are filled in."""

    def __init__(self, kind: type[StagedSettings], given: Mapping[Any, Any]) -> None:
        self._kind = kind
        self.top = {kind.field_name(str(key)): value for key, value in unfold_form(given).items()}

    def require(self, *names: str) -> None:
        self._kind.check_keys(self.top)
        if absent := [name for name in names if not self.top.get(name)]:
            raise ValueError(f"the config needs {' and '.join(absent)}")

    def folder(self, name: str) -> str:
        return join(absolute(str(self.top["output_dir"])), name)

    def own(self, name: str) -> dict[str, Any]:
        """Return what a section says itself."""
        own = self.top.get(name) or {}
        own = own.model_dump() if isinstance(own, Settings) else own
        if not isinstance(own, dict):
            raise ValueError(f"'{name}' must hold keys and values, indented below it")
        if own.get("ray_address", self.top.get("ray_address")) != self.top.get("ray_address"):
            raise ValueError(f"the stages share one Ray, so move ray_address from '{name}' to the top level")
        return {self._kind.stages[name].field_name(str(key)): value for key, value in unfold_form(own).items()}

    def fill(self, name: str, /, **chained: Any) -> str:
        """Lay a section's own values over the `chained` ones and the top level's, and return its output folder."""
        inherited = {key: value for key, value in self.top.items() if key in self._kind.stages[name].model_fields}
        self.top[name] = inherited | chained | self.own(name)
        return absolute(str(self.top[name]["output_dir"]))


class PreprocessSettings(ShardSettings, DatasetSettings):
    """A dataset's settings, and the cluster that builds it."""

    main_flags = ("preprocess_task", "max_height", "max_width", "num_frames", "train_fps", "validation_dataset_file")


class CurateSettings(ClusterSettings, CurationSettings):
    """A curation's settings, and the cluster that does its work."""

    main_flags = ("captioner", "caption_instruction", "min_seconds", "max_seconds", "min_motion")


class TrainFlowSettings(RaySettings, TrainSettings):
    """A training run's settings, and the cluster that it runs on."""

    heading = "Cluster"
    main_flags = ("max_train_steps", "learning_rate", "lora_rank", "train_batch_size", "num_gpus", "dry_run")

    retries: NonNegativeInt = 2
    """How often training that crashed or stalled is resumed from its newest checkpoint."""


class ValidateSettings(ClusterSettings, ValidationSettings):
    """A validation's settings, and the cluster that generates its videos."""

    main_flags = ("data_path", "validation_dataset_file", "max_samples", "min_ssim")


class GenerateSettings(ClusterSettings, GenerationSettings):
    """What to generate, and the cluster that does it for several prompts."""

    main_flags = ("prompt", "prompt_file", "image", "lora", "seed", "num_videos")


class CompareSettings(ClusterSettings, ComparisonSettings):
    """Which run a comparison shows and how, and the cluster that generates its videos."""

    main_flags = ("prompt", "prompt_file", "strengths", "steps")


class JudgeSettings(ClusterSettings, JudgingSettings):
    """A judgement's settings, and the cluster that generates its videos."""

    main_flags = ("prompt", "prompt_file", "num_videos")


class RerunSettings(ClusterSettings):
    """Which dataset to preprocess again, and what differs from its stored settings."""

    main_flags = ("shard",)

    output_dir: Location
    """The dataset."""
    shard: Annotated[list[Name], ONE_VALUE_PER_FLAG] = Field(default_factory=list)
    """Check these shards, such as shard-00003, and redo the failed or damaged ones. Default: redo all known to be."""
    force: bool = False
    """Go ahead even if most stored rows would be discarded."""
    cache_dir: Location | None = None
    """Where downloads are kept. Default: the stored setting."""

    def merge_with_stored(self) -> PreprocessSettings:
        """Return the settings of the dataset's last run, with those that are given here in their place."""
        request = stored_request(Storage(self.output_dir))
        stored = {name: value for name, value in request.settings.items() if name not in request.left_to_input}
        if os.environ.get("RAY_ADDRESS"):
            stored["ray_address"] = None
        return PreprocessSettings.parse(stored | self.model_dump(exclude={"shard"}, exclude_defaults=True))


class VerifySettings(RaySettings):
    """Which dataset to check, and how many actors do it."""

    output_dir: Location
    """The dataset."""
    workers: PositiveInt | None = None
    """How many actors check shards, up to 16 at a time each. They take no GPU. Default: one for each node."""


class DemoSettings(ClusterSettings):
    """Where the demo writes, and the cluster that it runs on."""

    main_flags = ("output_dir",)

    output_dir: Location = Field("fvflow-demo", validate_default=True)
    """Where the demo's clips, dataset, model and videos go."""


TRIAL = "trial"
_STAGES: dict[str, type[Settings]] = {
    "curate": CurateSettings,
    "preprocess": PreprocessSettings,
    "train": TrainFlowSettings,
    "validation": ValidateSettings,
    "compare": CompareSettings,
}


class PipelineSettings(StagedSettings):
    """The settings of all stages. The top level reaches each, and each one's input is the last one's output."""

    stages, main_flags = _STAGES, tuple(_STAGES)
    aliases: ClassVar[Mapping[str, str]] = {"validate": "validation"}

    output_dir: Location
    """Receives any curation/, dataset/, train/, validation/ and comparison/, unless a stage names its own."""
    curate: CurateSettings | None = None
    """The settings of `fvflow curate`, for raw footage. Only its input is required."""
    preprocess: PreprocessSettings
    """The settings of `fvflow preprocess`. Only its input is required, and with curate not even that."""
    train: TrainFlowSettings
    """The settings of `fvflow train`."""
    validation: ValidateSettings
    """The settings of `fvflow validate`."""
    compare: CompareSettings | None = None
    """The settings of `fvflow compare`, or true, to end with a page of the snapshots that names the best."""

    @model_validator(mode="before")
    @classmethod
    def _chain_stages(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        top = (sections := Sections(cls, given)).top
        for name in ("train", "validation"):
            if top.get(name) is False:
                raise ValueError(f"a run always has its {name} stage. Remove `{name}: false`, or use single commands")
        sections.require("model_path", "output_dir", "curate" if top.get("curate") else "preprocess")
        table = top.get("curate") and join(sections.fill("curate", output_dir=sections.folder("curation")), "clips.csv")
        dataset = sections.fill("preprocess", output_dir=sections.folder("dataset"))
        if table and not top["preprocess"].get("input"):
            top["preprocess"]["input"] = table
        from_rollouts = {}
        if top["preprocess"].get("preprocess_task") == "ode_trajectory":
            from_rollouts = {key: value for key, value in top["preprocess"].items() if key == "block_frames"}
            from_rollouts["objective"] = "ode_init"
        run = sections.fill("train", output_dir=sections.folder("train"), data_path=dataset, **from_rollouts)
        export = join(run, "export")
        shared_store = {}
        if (wanted := top.get("compare")) or wanted == {}:
            top["compare"] = {} if wanted is True else wanted
            comparison = sections.fill("compare", output_dir=sections.folder("comparison"), run=run, model_path=None)
            shared_store["video_store"] = top["compare"].get("video_store") or join(comparison, COMPARISON_STORE)
        else:
            top["compare"] = None
        folder = sections.folder("validation")
        sections.fill("validation", output_dir=folder, data_path=dataset, model_path=export, **shared_store)
        return top

    @model_validator(mode="after")
    def _trains(self) -> Self:
        if self.curate and join(self.curate.output_dir, "clips.csv") not in self.preprocess.input:
            raise ValueError("preprocess has an input of its own, and would not read what curate keeps. Remove one")
        if self.train.dry_run:
            raise ValueError("dry_run would leave nothing to validate. Remove it, or use `fvflow run --dry-run`")
        return self

    def as_trial(self, samples: int) -> "PipelineSettings":
        """Return the settings that take so many samples through every stage. Only their rows are kept for later."""
        root = join(self.output_dir, TRIAL)
        run, held_out = join(root, "train"), min(self.train.held_out_samples, samples // 4)
        changes: dict[str, dict[str, Any]] = {
            "preprocess": {"max_samples": samples},
            "train": {"output_dir": run, "max_train_epochs": 1.0, "held_out_samples": held_out, "on_change": "restart"},
            "validation": {"output_dir": join(root, "validation"), "model_path": join(run, "export")},
            "compare": {"output_dir": join(root, "comparison"), "run": run, "steps": (), "strengths": (1.0,)},
        }
        changes["validation"] |= {"max_samples": 1, "min_ssim": None, "video_store": None}
        stages = {name: own.model_copy(update=changes[name]) for name in changes if (own := getattr(self, name))}
        return self.model_copy(update=stages | {"output_dir": root})

    @property
    def stages_in_order(self) -> dict[str, Settings]:
        stages = {
            "curate": self.curate,
            "preprocess": self.preprocess,
            "train": self.train,
            "validate": self.effective_validation,
            "compare": self.compare,
        }
        return {name: stage for name, stage in stages.items() if stage}

    @property
    def input_models(self) -> list[str]:
        return [self.train.model_path]

    @property
    def effective_validation(self) -> ValidateSettings:
        """The last stage's settings. Unless they say otherwise, it compares this pipeline's export with its base."""
        stage = self.validation
        is_open = stage.compare_with_base is None and stage.model_path == join(self.train.output_dir, "export")
        return stage.model_copy(update={"compare_with_base": True}) if is_open else stage


class NightlySettings(ClusterSettings):
    """Where the nightly keeps its baselines, what it runs, and whom it tells."""

    heading = "Alerts and history"
    main_flags = ("accept", "config")

    output_dir: Location
    """Holds the baselines, the history, report.html and the newest runs: new, empty, or written by the nightly."""
    accept: bool = False
    """Store this run as the baseline for this device, precision and attention backend."""
    config: Location | None = None
    """A YAML file with your own models and data, or tolerances. Default: the tiny models on generated clips."""
    gate_throughput: bool = False
    """Fail when a stage has become slower, instead of warning."""
    notify: str | None = Field(None, pattern=r"^[a-z0-9-]+/[a-z0-9-]+$")
    """The Prefect block that is told when the run fails, as type/name, such as slack-webhook/alerts."""
    keep_runs: PositiveInt = 7
    """How many runs keep their datasets, models and videos. Baselines and history are always kept."""


class ServeSettings(Settings):
    """The Prefect server and worker of `fvflow serve`."""

    heading = "Deployments"
    main_flags = ("port", "state_dir")

    port: int = Field(4200, ge=1, le=65535)
    """The port of the UI and the API, on 127.0.0.1."""
    state_dir: Location | None = None
    """The folder for the server's database, password and logs. Default: ~/.local/share/fvflow/serve."""
    deployments: Location | None = None
    """Your own prefect.yaml, which is deployed at every start. Default: ours, keeping what you changed in the UI."""
    limit: PositiveInt = 1
    """How many runs go on at once. Each uses all of the machine's GPUs unless its parameters say otherwise."""
    nightly: bool | None = None
    """Turn the nightly's schedule on, or off with --no-nightly. Default: as you left it, and off at first."""
