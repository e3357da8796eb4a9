"""The config of `fvflow distill`, and the rules by which each stage gets its input from the stages before it."""

from typing import Any, Self

from pydantic import model_validator

from fastvideo_core.config.settings import Location
from fastvideo_core.dataset.manifest import read_manifest
from fastvideo_core.errors import RequestError
from fastvideo_core.files.listing import RECORDS_FOLDER
from fastvideo_core.files.locations import join
from fastvideo_core.files.storage import Storage
from fastvideo_core.inputs.detect import read_entries
from fastvideo_core.inputs.samples.settings import Task
from fastvideo_core.models.families.settings import ModelSettings
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.video_settings import Prompts
from fastvideo_core.training.common_settings import LayoutSettings
from flows.settings import JudgeSettings, PreprocessSettings, TrainFlowSettings
from flows.staged_settings import Sections, StagedSettings
from tasks.settings import JobSettings

_PROMPTS_FILE = f"{RECORDS_FOLDER}/prompts.json"
# Each size setting of train, and the matching setting of preprocess.
_SIZE_KEYS = {"num_height": "max_height", "num_width": "max_width", "num_frames": "num_frames"}
# The settings that the rollouts, and the ode_init run, copy from the train section.
_ROLLOUT_KEYS = {"student_timesteps", "flow_shift", "guidance_scale", "negative_prompt", "block_frames"}
_ODE_INIT_KEYS = {
    *LayoutSettings.model_fields,
    *"lora_training lora_rank lora_alpha lora_layers base_precision mixed_precision block_frames num_latent_t".split(),
    *"on_change stall_seconds wandb_mode tracker_project_name".split(),
}


class StudentDatasetSettings(PreprocessSettings):
    """The settings of the dataset that a student is distilled on."""

    preprocess_task: Task = "text_only"
    """What each row holds. Default: i2v if the model takes a first frame and the input has clips, or else text_only."""


class DistillSettings(StagedSettings):
    """The stages from prompts to a judged student. The student's settings in `train` also reach earlier stages."""

    stages = {
        "preprocess": StudentDatasetSettings,
        "rollouts": PreprocessSettings,
        "ode_init": TrainFlowSettings,
        "train": TrainFlowSettings,
        "judge": JudgeSettings,
    }
    main_flags = ("prompts", *stages)
    sources = ("prompts", "preprocess.input")

    output_dir: Location
    """The folder for dataset/, any rollouts/ and ode_init/, train/ and judgement/, unless a stage names its own."""
    prompts: Prompts = ()
    """A few prompts, in place of the input of preprocess."""
    preprocess: StudentDatasetSettings
    """The settings of `fvflow preprocess`: the videos' size, and an input of prompts, or of clips for first frames."""
    rollouts: PreprocessSettings | None = None
    """For self_forcing, the settings in which the teacher's rollouts differ from preprocess, such as solver."""
    ode_init: TrainFlowSettings | None = None
    """For self_forcing, the settings of `fvflow train` that initialise the student on the rollouts."""
    train: TrainFlowSettings
    """The settings of `fvflow train`, whose objective is dmd or self_forcing. Default: dmd."""
    judge: JudgeSettings
    """The settings of `fvflow judge`."""

    @model_validator(mode="before")
    @classmethod
    def _chain_stages(cls, values: Any) -> Any:
        """Decide which stages run, and fill in each section's folders and the settings that it takes from others."""
        if not isinstance(values, dict):
            return values
        sections = Sections(cls, values)
        top = sections.top
        sections.require("model_path", "output_dir", "prompts" if top.get("prompts") else "preprocess")
        for name in cls.stages:
            if top.get(name) is False:
                raise ValueError(f"the student's objective and start decide which stages run. Remove `{name}: false`")

        # The other stages follow from the student's settings, so those are read first.
        train = {"objective": "dmd", "output_dir": sections.folder("train"), "data_path": sections.folder("dataset")}
        student = TrainFlowSettings.parse({"model_path": top["model_path"]} | train | sections.explicit("train"))
        if not student.method.few_step:
            raise ValueError(f"{student.objective} distils no student. Give train the objective dmd or self_forcing")
        size = {key: getattr(student, name) for name, key in _SIZE_KEYS.items() if getattr(student, name)}
        source = {"input": sections.folder(_PROMPTS_FILE)} if top.get("prompts") else {}
        rollouts = source | sections.explicit("preprocess") | size
        dataset = source | size | {"output_dir": train["data_path"]}
        train["data_path"] = sections.fill("preprocess", **dataset)  # `fill` returns the section's output folder

        teacher = ModelSettings.parse({"model_path": top["model_path"]})
        has_initial_weights = student.init_lora or student.model_path != teacher.model_path
        if student.method.causal and (top.get("ode_init") or not has_initial_weights):
            export = _fill_ode_init(sections, student, rollouts)
            train["init_lora" if student.lora_training else "model_path"] = export
        elif top.get("rollouts") or top.get("ode_init"):
            unused = "rollouts" if top.get("rollouts") else "ode_init"
            raise ValueError(f"'{unused}' makes the start of a self_forcing student that names none itself. Remove it")
        run = sections.fill("train", **train)
        sections.fill("judge", output_dir=sections.folder("judgement"), model_path=join(run, "export"))
        return top

    @model_validator(mode="after")
    def _check_stages_connect(self) -> Self:
        if self.prompts and self.preprocess.input != [self.prompts_file]:
            raise ValueError("preprocess has an input of its own, and would not read the prompts. Remove one")
        starts = (self.train.model_path, *self.train.init_lora)
        if self.ode_init and join(self.ode_init.output_dir, "export") not in starts:
            raise ValueError("train has a start of its own, and would not use what ode_init makes. Remove one")
        if any(stage.dry_run for stage in self.runs.values()):
            raise ValueError("dry_run would leave nothing to judge. Remove it, or use `fvflow distill --dry-run`")
        return self

    def for_model(self, model: Model) -> Self:
        """Have the dataset hold first frames if the student is to learn from them, unless the config names its task."""
        conditions = model.geometry.conditions
        needs_clips = conditions.required or self.train.first_frame_rate
        if needs_clips and self.prompts:
            raise RequestError("This student learns from first frames. Replace prompts by clips as preprocess's input.")
        if self.preprocess.is_given("preprocess_task") or not (needs_clips or self._offers_first_frames(model)):
            return self
        dataset = self.preprocess.model_copy(update={"preprocess_task": model.geometry.tasks[-1]})
        return self.model_copy(update={"preprocess": dataset})

    def _offers_first_frames(self, model: Model) -> bool:
        """Whether the model may take a first frame, and the input has clips. An existing dataset keeps its task."""
        dataset = self.preprocess
        is_unwanted = self.train.method.causal or self.train.first_frame_rate == 0
        if self.prompts or is_unwanted or not model.geometry.conditions.optional:
            return False
        if stored := read_manifest(Storage(dataset.output_dir)).request:
            return bool(stored.settings["preprocess_task"] != "text_only")
        return not any(entry.is_prompt for entry in read_entries(dataset, dataset.cache))

    @property
    def prompts_file(self) -> str:
        return join(self.output_dir, _PROMPTS_FILE)

    @property
    def datasets(self) -> dict[str, PreprocessSettings]:
        return {name: stage for name in ("preprocess", "rollouts") if (stage := getattr(self, name))}

    @property
    def runs(self) -> dict[str, TrainFlowSettings]:
        return {name: stage for name in ("ode_init", "train") if (stage := getattr(self, name))}

    @property
    def stages_in_order(self) -> dict[str, JobSettings]:
        return {**self.datasets, **self.runs, "judge": self.judge}

    @property
    def runs_for_preflight(self) -> dict[str, TrainFlowSettings]:
        """The training runs, with the initial model in place of the export that `ode_init` has not written yet."""
        start = self.ode_init.model_dump(include={"model_path", "init_lora"}) if self.ode_init else {}
        return {name: run.model_copy(update=start) for name, run in self.runs.items()}

    @classmethod
    def chained_keys(cls, section: str) -> set[str]:
        keys = {"input", "preprocess_task", "objective"}
        if section in ("rollouts", "ode_init"):
            keys.update(cls.stages[section].model_fields)
        return keys

    @classmethod
    def shown_keys(cls, section: str) -> tuple[str, ...]:
        if section == "train":
            return ("objective", "student_timesteps", *TrainFlowSettings.main_flags)
        return tuple(_SIZE_KEYS.values()) if section == "preprocess" else super().shown_keys(section)


def _fill_ode_init(sections: Sections, student: TrainFlowSettings, dataset: dict[str, Any]) -> str:
    """Fill in the teacher's rollouts of `dataset` and the run that learns them. Return that run's export."""
    rollouts = dataset | student.model_dump(include=_ROLLOUT_KEYS, exclude_defaults=True)
    rollouts |= {"output_dir": sections.folder("rollouts"), "preprocess_task": "ode_trajectory"}
    if student.warp_denoising_step is False:
        rollouts["flow_shift"] = 1.0
    if student.teacher_path:
        rollouts["model_path"] = student.teacher_path
    run = student.model_dump(include=_ODE_INIT_KEYS, exclude_defaults=True)
    run |= {"objective": "ode_init", "export_adapter_only": student.lora_training}
    run |= {"output_dir": sections.folder("ode_init"), "data_path": sections.fill("rollouts", **rollouts)}
    return join(sections.fill("ode_init", **run), "export")
