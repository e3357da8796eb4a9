"""The parameters of each flow: the library's settings together with those of the cluster."""

import os
import re
from collections.abc import Mapping
from ipaddress import ip_address
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from fastvideo_core.config.flags import ONE_VALUE_PER_FLAG
from fastvideo_core.config.settings import CommaSeparated, Location, Name, Settings
from fastvideo_core.curation.settings import CurationSettings
from fastvideo_core.dataset.recovery import stored_request
from fastvideo_core.evaluation.command_settings import ComparisonSettings, GenerationSettings, JudgingSettings
from fastvideo_core.evaluation.output_folders import COMPARISON_STORE
from fastvideo_core.evaluation.scoring.settings import EvaluationSettings
from fastvideo_core.files.locations import join
from fastvideo_core.files.storage import Storage
from fastvideo_core.inputs.settings import ReadingSettings
from fastvideo_core.preflight.settings import CalibrationSettings, DoctorSettings
from fastvideo_core.preprocess.settings import DatasetSettings
from fastvideo_core.report.settings import ReportSettings
from fastvideo_core.sampling.video_settings import ValidationSettings
from fastvideo_core.sharing.settings import ExportSettings
from fastvideo_core.training.settings import TrainSettings
from flows.staged_settings import Sections, StagedSettings
from tasks.settings import NOTIFY_PATTERN, ClusterSettings, JobSettings, NotifySettings, RaySettings


class PreprocessSettings(ClusterSettings, DatasetSettings):
    """A dataset's settings, and the cluster that builds it."""

    heading = "Cluster"
    main_flags = ("preprocess_task", "max_height", "max_width", "num_frames", "train_fps", "validation_dataset_file")

    previews: NonNegativeInt = 4
    """How many new rows are decoded into previews for the run's page on a Prefect server."""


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

    main_flags = ("prompt", "prompt_file", "image", "lora", "seed", "num_videos", "draft")
    sources = ("prompt", "prompt_file")


class CompareSettings(ClusterSettings, ComparisonSettings):
    """Which run a comparison shows and how, and the cluster that generates its videos."""

    main_flags = ("prompt", "prompt_file", "lora", "strengths", "steps", "draft")

    @property
    def job_folder(self) -> str:
        return self.output_folder


class JudgeSettings(ClusterSettings, JudgingSettings):
    """A judgement's settings, and the cluster that generates its videos."""

    main_flags = ("prompt", "prompt_file", "num_videos")


class EvaluateSettings(ClusterSettings, EvaluationSettings):
    """What to evaluate, and the cluster that samples and measures it."""

    main_flags = ("reference", "prompt", "prompt_file", "num_videos", "vbench")


class RerunSettings(ClusterSettings):
    """Which dataset to preprocess again, and what differs from its stored settings."""

    main_flags = ("shard",)

    output_dir: Location
    """The folder or URL of the dataset."""
    shard: Annotated[list[Name], CommaSeparated, ONE_VALUE_PER_FLAG] = Field(default_factory=list)
    """Check these shards, such as shard-00003, and redo the failed or damaged ones. Default: all known bad ones."""
    force: bool = False
    """Go ahead even if most stored rows would be discarded."""
    cache_dir: Location | None = None
    """Where downloads are kept. Default: the stored setting."""

    def merge_with_stored(self) -> PreprocessSettings:
        """Return the settings of the dataset's last run, with those that are given here in their place."""
        request = stored_request(Storage(self.output_dir))
        stored = {name: value for name, value in request.settings.items() if name not in request.left_to_input}
        if request.given_folders:
            stored["folders"] = request.given_folders
        if os.environ.get("RAY_ADDRESS"):
            stored["ray_address"] = None
        return PreprocessSettings.parse(stored | self.model_dump(exclude={"shard"}, exclude_defaults=True))


class VerifySettings(RaySettings):
    """Which dataset to check, and how many actors do it."""

    output_dir: Location
    """The folder or URL of the dataset."""
    workers: PositiveInt | None = None
    """How many actors check shards, up to 16 at a time each. They take no GPU. Default: one for each node."""

    @property
    def job_folder(self) -> None:
        """A check is no part of what the dataset has cost, and may have no right to write."""


class DemoSettings(ClusterSettings):
    """Where the demo writes, and the cluster that it runs on."""

    main_flags = ("output_dir",)

    output_dir: Location = Field("fvflow-demo", validate_default=True)
    """Where the demo's clips, dataset, model and videos go."""


class PipelineSettings(StagedSettings):
    """The settings of all stages. Each stage inherits the top level, and reads the output of the stage before it."""

    stages = {
        "curate": CurateSettings,
        "preprocess": PreprocessSettings,
        "train": TrainFlowSettings,
        "validation": ValidateSettings,
        "compare": CompareSettings,
        "evaluate": EvaluateSettings,
    }
    main_flags = tuple(stages)
    sources = ("preprocess.input", "curate")
    aliases: ClassVar[Mapping[str, str]] = {"validate": "validation"}

    output_dir: Location
    """The folder in which each stage writes a folder, such as dataset/ or train/, unless it names its own."""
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
    evaluate: EvaluateSettings | None = None
    """The settings of `fvflow evaluate`, or true, to measure the trained model against its base model and its clips."""

    @model_validator(mode="before")
    @classmethod
    def _chain_stages(cls, values: Any) -> Any:
        """Fill in each section's output folder, and its input from the stage before it."""
        if not isinstance(values, dict):
            return values
        sections = Sections(cls, values)
        top = sections.top
        for name in ("train", "validation"):
            if top.get(name) is False:
                raise ValueError(f"a run always has its {name} stage. Remove `{name}: false`, or use single commands")
        sections.require("model_path", "output_dir", "curate" if top.get("curate") else "preprocess")
        curation = sections.fill("curate", output_dir=sections.folder("curation")) if top.get("curate") else None
        dataset = sections.fill("preprocess", output_dir=sections.folder("dataset"))
        if curation and not top["preprocess"].get("input"):
            top["preprocess"]["input"] = join(curation, "clips.csv")
        from_rollouts = {}
        if top["preprocess"].get("preprocess_task") == "ode_trajectory":
            from_rollouts = {key: value for key, value in top["preprocess"].items() if key == "block_frames"}
            from_rollouts["objective"] = "ode_init"
        run = sections.fill("train", output_dir=sections.folder("train"), data_path=dataset, **from_rollouts)
        export = join(run, "export")
        shared_store = {}
        compare_section = top.get("compare")
        if compare_section or compare_section == {}:
            top["compare"] = {} if compare_section is True else compare_section
            comparison = sections.fill("compare", output_dir=sections.folder("comparison"), run=run, model_path=None)
            shared_store["video_store"] = top["compare"].get("video_store") or join(comparison, COMPARISON_STORE)
        else:
            top["compare"] = None
        folder = sections.folder("validation")
        sections.fill("validation", output_dir=folder, data_path=dataset, model_path=export, **shared_store)
        cls._chain_evaluation(sections, export)
        return top

    @staticmethod
    def _chain_evaluation(sections: Sections, export: str) -> None:
        """Evaluate the export against the base model, which the section inherits, and against the dataset's clips."""
        top = sections.top
        section = top.get("evaluate")
        if not section and section != {}:
            top["evaluate"] = None
            return
        top["evaluate"] = {} if section is True else section
        dataset = top["preprocess"]
        chained = {}
        has_clips = dataset.get("preprocess_task") not in ("text_only", "ode_trajectory")
        if has_clips and "reference" not in sections.explicit("evaluate"):
            chained = {key: value for key, value in dataset.items() if key in ReadingSettings.model_fields}
            chained["reference"] = dataset.get("input")
        sections.fill("evaluate", output_dir=sections.folder("evaluation"), videos=export, **chained)

    @model_validator(mode="after")
    def _check_stages_connect(self) -> Self:
        if self.curate and join(self.curate.output_dir, "clips.csv") not in self.preprocess.input:
            raise ValueError("preprocess has an input of its own, and would not read what curate keeps. Remove one")
        if self.train.dry_run:
            raise ValueError("dry_run would leave nothing to validate. Remove it, or use `fvflow run --dry-run`")
        return self

    def as_trial(self, samples: int) -> "PipelineSettings":
        """Return the settings of a trial on a few samples. The full run reuses only the trial's dataset rows."""
        root = join(self.output_dir, "trial")
        run = join(root, "train")
        held_out = min(self.train.held_out_samples, samples // 4)
        changes: dict[str, dict[str, Any]] = {
            "preprocess": {"max_samples": samples},
            "train": {"output_dir": run, "max_train_epochs": 1.0, "held_out_samples": held_out, "on_change": "restart"},
            "validation": {"output_dir": join(root, "validation"), "model_path": join(run, "export")},
            "compare": {"output_dir": join(root, "comparison"), "run": run, "steps": (), "strengths": (1.0,)},
        }
        changes["validation"] |= {"max_samples": 1, "min_ssim": None, "video_store": None}
        stages = {name: stage.model_copy(update=changes[name]) for name, stage in self if name in changes and stage}
        return self.model_copy(update=stages | {"output_dir": root, "evaluate": None})

    @property
    def stages_in_order(self) -> dict[str, JobSettings]:
        stages = {
            "curate": self.curate,
            "preprocess": self.preprocess,
            "train": self.train,
            "validate": self.effective_validation,
            "compare": self.compare,
            "evaluate": self.evaluate,
        }
        return {name: stage for name, stage in stages.items() if stage}

    @property
    def effective_validation(self) -> ValidateSettings:
        """The validation's settings. By default, this pipeline's export is compared with its base model."""
        stage = self.validation
        uses_default = stage.compare_with_base is None and stage.model_path == join(self.train.output_dir, "export")
        return stage.model_copy(update={"compare_with_base": True}) if uses_default else stage


class NightlySettings(ClusterSettings):
    """Where the nightly keeps its baselines, what it runs, and whom it tells."""

    heading = "Alerts and history"
    main_flags = ("accept", "config")
    notifies_of_success = False

    output_dir: Location
    """The folder for the baselines, the history, report.html and the newest runs. It must hold no other files."""
    accept: bool = False
    """Store this run as the baseline for this device, precision and attention backend."""
    config: Location | None = None
    """A YAML file with your own models and data, or tolerances. Default: the tiny models on generated clips."""
    gate_throughput: bool = False
    """Fail when a stage has become slower, instead of warning."""
    notify: Name | None = Field(None, json_schema_extra={"pattern": NOTIFY_PATTERN})
    """Whom to tell when the run fails: a variable that holds a URL, as ALERT_URL, or a Prefect block, as type/name."""
    keep_runs: PositiveInt = 7
    """How many runs keep their datasets, models and videos. Baselines and history are always kept."""


class DoctorCommandSettings(NotifySettings, DoctorSettings):
    """What `fvflow doctor` checks, and whom it tells."""


class CalibrateCommandSettings(NotifySettings, CalibrationSettings):
    """What `fvflow calibrate` measures, and whom it tells."""


class ReportCommandSettings(NotifySettings, ReportSettings):
    """What `fvflow report` shows, and whom it tells."""


class ExportCommandSettings(NotifySettings, ExportSettings):
    """What `fvflow export` shares, and whom it tells."""


class ServeSettings(Settings):
    """The Prefect server and worker of `fvflow serve`."""

    heading = "Deployments"
    main_flags = ("port", "state_dir")

    port: int = Field(4200, ge=1, le=65535)
    """The port of the UI and the API."""
    host: Name | None = None
    """An address to listen on besides 127.0.0.1, for a proxy on another machine. 0.0.0.0 stands for all."""
    public_url: Name | None = None
    """The address at which browsers reach the server through a proxy, such as https://fvflow.example.com, for links."""
    state_dir: Location | None = None
    """The folder for the server's database, password and logs. Default: ~/.local/share/fvflow/serve."""
    deployments: Location | None = None
    """Your own prefect.yaml, which is deployed at every start. Default: ours, keeping what you changed in the UI."""
    limit: PositiveInt = 1
    """How many flow runs execute at once. Each uses all of the machine's GPUs unless its parameters say otherwise."""
    nightly: bool | None = None
    """Turn the nightly's schedule on, or off with --no-nightly. Default: as you left it, and off at first."""

    @field_validator("host")
    @classmethod
    def _check_host(cls, host: str | None) -> str | None:
        try:
            return None if host is None else str(ip_address(host))
        except ValueError:
            raise ValueError("give an IP address, such as 0.0.0.0. The proxy's name goes in --public-url") from None

    @field_validator("public_url")
    @classmethod
    def _check_public_url(cls, url: str | None) -> str | None:
        if url is not None and not re.fullmatch(r"https?://[^/?#@\s]+/?", url):
            raise ValueError("give only a scheme, a host and any port, as in https://fvflow.example.com, with no path")
        return url and url.rstrip("/")
