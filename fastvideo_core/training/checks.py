"""Checks of a training request that read only configs and metadata, so they run before any slow import."""

from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from fastvideo_core.dataset.integrity import mark_missing_or_resized
from fastvideo_core.dataset.manifest import read_manifest
from fastvideo_core.dataset.paths import root_of
from fastvideo_core.errors import RequestError
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.conditions import FIRST_FRAME, LAST_FRAME
from fastvideo_core.models.families import DEFAULT_FAMILY, open_model
from fastvideo_core.models.geometry import Geometry
from fastvideo_core.models.lora.files import open_loras
from fastvideo_core.models.model import Model
from fastvideo_core.models.vsa import GATE
from fastvideo_core.summary import format_command
from fastvideo_core.training.audio import check_audio
from fastvideo_core.training.common_settings import SparsitySettings, mesh_shape
from fastvideo_core.training.experts import split_into_runs
from fastvideo_core.training.method import METHODS
from fastvideo_core.training.monitoring.extra_loras import open_extra_loras
from fastvideo_core.training.monitoring.sample_sizes import check_listed_prompts
from fastvideo_core.training.network.sparsity import check_sparse_training
from fastvideo_core.training.run_folder import RunFolder
from fastvideo_core.training.settings import TrainSettings

if TYPE_CHECKING:
    from fastvideo_core.dataset.reader import Dataset

_DEFAULT_DECAY = SparsitySettings().VSA_decay_rate, SparsitySettings().VSA_decay_interval_steps


def check_request(settings: TrainSettings, model: Model, task: str | None = None) -> None:
    """Validate a request. `task` is the `--preprocess-task` of a dataset that has yet to be preprocessed."""
    runs = split_into_runs(settings, model)
    for run in runs:
        trained_component(run, model)  # called for its checks
    check_ineffective_settings(runs[0])
    open_loras(settings.init_lora, settings.cache)  # raises if a LoRA cannot be opened
    open_extra_loras(settings, model)
    check_listed_prompts(settings, model.geometry)
    starts = settings.method.starting_models(settings.with_model_defaults(model), model)
    if not settings.dry_run or model.has_weights:
        for start in starts.values():
            start.check_complete()
    if settings.ranks_per_node:
        mesh_shape(settings, settings.ranks_per_node * (settings.nnodes or 1))  # raises if the ranks do not divide
    if task:
        check_task(settings, model, task)


def check_before_loading(settings: TrainSettings) -> None:
    """Refuse a wrong model or dataset path at once. Training would do so only after seconds of imports."""
    model = open_model(settings.model_path, settings.cache)
    for run in split_into_runs(settings, model):
        trained_component(run, model)  # called for its checks
    check_listed_prompts(settings, model.geometry)
    if not (settings.dry_run and settings.gpu_memory):  # such a dry run may plan for a dataset that does not exist yet
        check_datasets(settings, model)


def check_datasets(settings: TrainSettings, model: Model) -> None:
    """Refuse a missing dataset, and an unsuitable one if the run is new. Other runs may read an earlier version."""
    from fastvideo_core.dataset.reader import find_files  # which imports pyarrow

    is_new = not (settings.expert or settings.resume_from_checkpoint or Storage(settings.output_dir).children())
    for location, _ in settings.datasets:
        if is_new and not settings.dry_run:
            check_dataset(location, open_newest(location), settings, model)
        elif not read_manifest(Storage(root_of(location))).version:
            find_files(location)


def open_newest(location: str) -> "Dataset":
    """Open a dataset's newest version, unless files of it are missing or cut short."""
    from fastvideo_core.dataset.reader import open_dataset  # which imports pyarrow

    storage = Storage(root_of(location))
    manifest = read_manifest(storage)
    if manifest.version:
        listed = zip(manifest.shards, mark_missing_or_resized(storage, manifest).shards, strict=True)
        if damaged := [current for stored, current in listed if current != stored]:
            raise RequestError(
                f"{location} has {len(damaged)} damaged shards, such as {damaged[0].name}: {damaged[0].error}. "
                f"{format_command('rerun', storage.root)} makes them again."
            )
    return open_dataset(location)


def check_dataset(location: str, dataset: "Dataset", settings: TrainSettings, model: Model) -> None:
    """Refuse a dataset that is empty, unfinished, or made for another model or method."""
    family = dataset.recipe.get("family", DEFAULT_FAMILY.name)
    if "weights" in dataset.recipe and family != model.family.name:
        raise RequestError(
            f"{location} was made for {family}, and {model.name} is of the family {model.family.name}. Preprocess its "
            "input with this model, into another --output-dir."
        )
    wanted = settings.method.schemas(model.geometry)
    found = dataset.schema.name
    if found not in wanted:
        task = task_for(settings, model.geometry)
        raise RequestError(
            f"{location} holds {found} rows, and {settings.objective} on this model needs {wanted[0]}. Preprocess "
            f"with --preprocess-task {task}, or train with {_suitable_objective(found, model)}."
        )
    if not len(dataset):
        raise RequestError(f"{location} has no rows to train on.")
    rerun = format_command("rerun", dataset.root)
    if dataset.has_lost_repeats:
        raise RequestError(f"{location} has lost an index, which says how often rows are used. Run {rerun}.")
    if dataset.manifest and not dataset.manifest.is_whole and not settings.allow_failed_shards:
        names = [shard.name for shard in dataset.manifest.shards if shard.state != "done"]
        what = f"{len(names)} failed or damaged shards, such as {names[0]}" if names else "failed or unfinished samples"
        raise RequestError(f"{location} has {what}. Finish it with {rerun}, or give --allow-failed-shards.")


def _suitable_objective(schema: str, model: Model) -> str:
    """Suggest an `--objective` that accepts rows of this schema, for an error message."""
    # Try flow_matching and ode_init first.
    for name in sorted(METHODS.names, key=lambda name: name not in ("flow_matching", "ode_init")):
        with suppress(RequestError):  # someone's broken package
            if schema in METHODS.load(name).schemas(model.geometry):
                return f"--objective {name}"
    return "a model and an --objective that suit them"


def check_ineffective_settings(settings: TrainSettings) -> None:
    """Refuse a setting that would have no effect, unless the run has already been started with it."""
    if settings.ema_start_step and not settings.ema_decay:
        problem = "--ema-start-step is for a moving average. Give --ema-decay, or leave it out."
    elif settings.lora_alpha and not settings.lora_training:
        problem = "--lora-alpha is for a LoRA. Leave out either it or --lora-training false."
    elif settings.lora_layers and not settings.lora_training:
        problem = "--lora-layers is for a LoRA. Leave out either it or --lora-training false."
    elif not settings.VSA_sparsity and (settings.VSA_decay_rate, settings.VSA_decay_interval_steps) != _DEFAULT_DECAY:
        problem = "--VSA-decay-rate and --VSA-decay-interval-steps need a --VSA-sparsity. Give it, or leave them out."
    elif settings.validation_draft and not settings.log_validation:
        problem = "--validation-draft is for validation during training. Give --log-validation, or leave it out."
    else:
        return
    if not RunFolder(settings.output_dir).has_started():
        raise RequestError(problem)


def trained_component(settings: TrainSettings, model: Model) -> str:
    """Check that the model can be trained with these settings, and return the name of the transformer to train."""
    is_student = settings.method.makes_student
    objective_flag = f"--objective {settings.objective}"
    if is_student:
        model.family.require("students", f"Leave out {objective_flag}.")
    if settings.pack_tokens:
        model.family.require("packing", "Leave out --pack-tokens.")
    if settings.sp_size > 1:
        model.family.require("sequence parallelism", "Leave out --sp-size.")
    if settings.base_precision:
        model.family.require("fp8", "Leave out --base-precision.")
    check_sparse_training(settings, model)
    check_audio(settings, model)
    geometry = model.geometry
    if settings.first_frame_rate is not None and (settings.method.causal or not geometry.conditions.optional):
        raise RequestError(
            "--first-frame-rate is for fine-tuning a TI2V model or LTX-2, or for dmd of TI2V. Leave it out."
        )
    if geometry.conditions.requires(LAST_FRAME) and (is_student or settings.num_latent_t):
        culprit = "--num-latent-t, which would cut it off" if settings.num_latent_t else objective_flag
        raise RequestError(f"{model.name} is given its last frame, so leave out {culprit}.")
    if geometry.conditions.requires(FIRST_FRAME) and settings.num_latent_t == 1:
        raise RequestError(
            f"{model.name} is given its first frame, so it learns nothing from --num-latent-t 1. Raise it."
        )
    has_experts = len(model.transformers) > 1
    if has_experts and settings.method.causal:
        raise RequestError(f"{model.name} has two experts, and a causal student has one. Use --objective dmd.")
    if has_experts and not settings.expert:
        raise RequestError(
            f"{model.name} has two experts. Train one at a time, with --expert high or --expert low; or give "
            "--lora-rank for a pair of LoRAs."
        )
    if settings.expert and not has_experts:
        raise RequestError(f"{model.name} has one transformer, so leave out --expert.")
    if has_experts and not 0 < (model.family.boundary(model) or 0) < 1:
        raise RequestError(f"{model.name} has two experts and no boundary_ratio in model_index.json. Restore it.")

    if settings.export_adapter_only and not settings.lora_training:
        raise RequestError("--export-adapter-only is for a LoRA. Give --lora-rank, or leave it out.")
    if (settings.snapshot_steps or settings.snapshot_epochs) and not settings.lora_training:
        raise RequestError("Snapshots are of a LoRA. Give --lora-rank, or use --weight-only-checkpointing-steps.")
    # This raises if a --lora-layers pattern matches nothing. The datasets may yet turn out to have sound.
    lora_layers(settings, replace(model, uses_audio=settings.with_audio is not False))

    component = settings.transformer_of(model)
    model.family.check_trainable(model, component)
    heads = model.family.transformer_size(model, component).heads
    if heads % settings.sp_size:
        divisors = ", ".join(str(size) for size in range(1, heads + 1) if heads % size == 0)
        raise RequestError(f"--sp-size must divide the model's {heads} attention heads. Use one of {divisors}.")
    return component


def lora_layers(settings: TrainSettings, model: Model, *, every: bool = False) -> list[str]:
    """List the layers that `--lora-layers` selects, or all layers if `every`. Some may be absent from this model.

    VSA's gates are always among them, since they start at zero.
    """
    kinds = {**model.family.lora_layers, **(model.family.audio_lora_layers if model.uses_audio else {})}
    layers: dict[str, str] = {}  # the kind of each layer, by its name
    blocks = [f"{model.family.blocks_name}.{number}" for number in range(model.family.transformer_size(model).layers)]
    for block in blocks:
        for kind, names in kinds.items():
            layers |= {f"{block}.{name}": kind for name in names}
    gates = [f"{block}.{GATE}" for block in blocks]
    if every or not settings.lora_layers:
        return [*layers, *gates]
    chosen = set[str]()
    for pattern in settings.lora_layers:
        glob = f"*.{pattern}.*"
        matches = {name for name, kind in layers.items() if pattern == kind or fnmatchcase(f".{name}.", glob)}
        if not matches:
            raise RequestError(
                f"--lora-layers {pattern} names no layer. Choose from {', '.join(kinds)}, or give a part of a name "
                f"such as {next(iter(layers))}, in which * and [0-4] may stand."
            )
        chosen |= matches
    return [name for name in layers if name in chosen] + gates


def check_task(settings: TrainSettings, model: Model, task: str) -> None:
    """Refuse a `--preprocess-task` that would produce rows which the training method cannot use."""
    if task == "text_only" and settings.first_frame_rate:
        raise RequestError("text_only rows have no first frames for --first-frame-rate. Set preprocess_task: i2v.")
    if task not in (schema.removesuffix("_text_only") for schema in settings.method.schemas(model.geometry)):
        wanted = task_for(settings, model.geometry)
        remedy = f"Set preprocess_task: {wanted}, or change the model or the objective."
        if task == "text_only" and not settings.method.few_step:
            remedy += " To train on prompts alone, set preprocess_task: ode_trajectory, or use `fvflow distill`."
        raise RequestError(
            f"preprocess would make {task} rows, and {settings.objective} on {model.name} needs {wanted} rows. {remedy}"
        )


def check_blocks(settings: TrainSettings, lengths: set[int]) -> None:
    """Refuse latent frame counts that a causal student cannot split into whole blocks."""
    block = settings.causal_frames or 1
    for frames in (length for length in lengths if length % block):
        remedy = f"--num-latent-t {frames - frames % block}, or " if frames > block else ""
        raise RequestError(
            f"The samples have {frames} latent frames, which are no whole number of blocks of {block}. "
            f"Give {remedy}another --block-frames."
        )


def task_for(settings: TrainSettings, geometry: Geometry) -> str:
    """Return the `--preprocess-task` that makes the rows which the method takes."""
    return settings.method.schemas(geometry)[0].removesuffix("_text_only")
