"""The first steps of preprocessing: check the request, list the input, and screen its files by their headers.

These steps need neither weights nor workers, and write only to the user's cache.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fastvideo_core.dataset.manifest import surviving_manifest
from fastvideo_core.dataset.stored_dataset import StoredDataset, read_stored
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.executor import Executor
from fastvideo_core.files.listing import ListingRecord, stat
from fastvideo_core.files.storage import Storage
from fastvideo_core.inputs.detect import read_entries
from fastvideo_core.inputs.entry import Entry
from fastvideo_core.inputs.prompts.prompt_file import read_validation_file
from fastvideo_core.inputs.samples.controls import check_validation_controls
from fastvideo_core.inputs.samples.file_info import FileInfoCache, OnFile
from fastvideo_core.inputs.samples.folders import Treatments
from fastvideo_core.inputs.samples.masks import Masks
from fastvideo_core.inputs.samples.sample import InputSample, Verdict
from fastvideo_core.inputs.samples.screening import ScreeningResult, screen
from fastvideo_core.inputs.samples.selection import fill_trigger_placeholder
from fastvideo_core.inputs.samples.settings import is_list_file
from fastvideo_core.inputs.samples.validation_set import validation_samples
from fastvideo_core.inputs.samples.windows import Framing
from fastvideo_core.inputs.trainers.keys import without_configs
from fastvideo_core.inputs.trainers.settings import TrainerSettings, override_notices
from fastvideo_core.models.model import Model
from fastvideo_core.preprocess.parts.choosing import check_preprocess_task, make_recipe
from fastvideo_core.preprocess.parts.recipe import Recipe
from fastvideo_core.preprocess.settings import DatasetSettings
from fastvideo_core.preprocess.sound import sound_choice, with_sound
from fastvideo_core.preprocess.summaries import ScreeningSummary, count_buckets, summarise_left_out
from fastvideo_core.preprocess.up_to_date import request_key
from fastvideo_core.process.meter import timed
from fastvideo_core.sampling.schedule import Schedule


@dataclass(frozen=True)
class BuildRequest:
    """Preprocessing settings that have been checked against their model and each other."""

    settings: DatasetSettings  # may be a flow's subclass, whose further fields are stored for `rerun` too
    model: Model
    framing: Framing
    key: str | None  # a hash by which a later run recognises the same request


def resolve_request(settings: DatasetSettings, model: Model) -> BuildRequest:
    """Refuse settings that are wrong whatever the input holds, before the input is listed."""
    check_preprocess_task(settings.preprocess_task, model)
    model.with_audio(bool(settings.with_audio))  # raises if the model has no sound
    if settings.preprocess_task == "ode_trajectory":
        Schedule.from_settings(settings)  # raises if the rollout's settings are invalid
    framing = Framing(settings, model.geometry, settings.seed)
    Treatments(settings, model.geometry)  # raises if a folder's size or length does not suit the model
    return BuildRequest(settings, model, framing, request_key(settings, model))


@dataclass(frozen=True)
class ListedInput:
    """The files and table rows of a request's input, with the dataset as it was when they were listed."""

    request: BuildRequest
    entries: Sequence[Entry]
    stored: StoredDataset
    listings: ListingRecord


def list_input(request: BuildRequest) -> ListedInput:
    """Read the stored dataset's manifest and indexes, and then list the input and read its captions."""
    settings = request.settings
    storage = Storage(settings.output_dir)
    stored = read_stored(storage, surviving_manifest(storage))
    listings = ListingRecord(settings.output_dir)
    with listings.recording():
        return ListedInput(request, read_entries(settings, settings.cache, stored.input_metadata), stored, listings)


@dataclass(frozen=True)
class ScreenedInput:
    """A request's samples, beside the dataset as it was when they were listed."""

    settings: DatasetSettings
    recipe: Recipe  # without the weights' hashes
    screened: ScreeningResult
    validation: Sequence[InputSample]
    stored: StoredDataset  # its `input_metadata` now holds what is known of the input's files
    request_key: str | None
    listings: ListingRecord
    trainer: TrainerSettings  # from another trainer's dataset file. `settings` already has its values

    def with_negative_prompt(self, text: str) -> "ScreenedInput":
        """Return this input as if the text had been given as --negative-prompt."""
        validation = list(self.validation)
        if validation:
            validation[0] = replace(validation[0], caption=text)
        settings = self.settings.model_copy(update={"negative_prompt": text})
        return replace(self, settings=settings, recipe=self.recipe.with_negative_prompt(text), validation=validation)

    def summary(self) -> ScreeningSummary:
        samples = self.screened.samples
        return ScreeningSummary(
            inputs=self.screened.inputs,
            kept=len(samples),
            provisional=sum(map(_is_undecoded, samples)),
            **summarise_left_out(self.screened.left_out),
            buckets=count_buckets(samples),
            validation_rows=len(self.validation),
            unused=self.screened.unused_files.counts,
            warnings=list(self.screened.warnings),
        )

    def verdict_lines(self) -> Iterator[dict[str, Any]]:
        """Yield a line of `--verdicts` for each sample."""
        for sample in self.screened.samples:
            window = sample.clip and sample.clip.window
            detail = ""
            if window:
                length = f"{window.frames} frames" if window.frames > 1 else "One frame"
                detail = f"{length} of {window.width}x{window.height} from {window.start_seconds:.2f} s."
            if sample.has_sound:
                detail += " It has sound."
            if sample.mask:
                detail += " It has a mask."
            if sample.control:
                detail += " It has a control."
            if sample.repeats > 1:
                detail += f" It is repeated {sample.repeats:,} times."
            if sample.is_reg:
                detail += " It is for regularisation."
            yield _verdict_line(sample, "keep", "ok", detail) | {"provisional": _is_undecoded(sample)}
        for verdict in self.screened.left_out:
            # Report a failed sample as provisionally kept, since `fvflow preprocess` will try it again.
            failed = verdict.verdict == "failed"
            decision = "keep" if failed else "reject"
            yield _verdict_line(verdict, decision, verdict.reason, verdict.detail) | {"provisional": failed}


def screen_input(listed: ListedInput, on_file: OnFile = lambda _: None) -> ScreenedInput:
    """Read the headers of the input's files, decide which samples to keep, and build the recipe of their rows."""
    request = listed.request
    entries = listed.entries
    settings = request.settings
    model = request.model
    framing = request.framing
    trainer = TrainerSettings.of(entries, settings, model.geometry)
    if trainer.datasets:
        entries = [*without_configs(entries), *trainer.notices, *override_notices(entries, settings, model.geometry)]
        settings = trainer.applied_to(settings)
        framing = Framing(settings, model.geometry, settings.seed)
    file_info = FileInfoCache(
        settings.cache,
        listed.stored.input_metadata,
        decode_timeout=settings.decode_timeout,
        retries=settings.retries,
        lost=not listed.stored.knows_its_inputs,
    )
    file = settings.validation_dataset_file
    with listed.listings.recording():
        rows = read_validation_file(file, settings.cache, settings.charset) if file else []
        for exclude_file in filter(is_list_file, settings.exclude):
            stat(exclude_file)  # adds the file to the recorded listings, so that a change to it is noticed
        treatments = Treatments(settings, model.geometry)
        masks = Masks(treatments, file_info)
    masks.check(entries)
    treatments.check_all_apply(entries)
    rows = [replace(row, caption=fill_trigger_placeholder(row.caption, settings.trigger_word)) for row in rows]
    if file:  # the validation file and its media are not reported as unused files of the input
        used = {file} | {media.file.place for row in rows for media in row.media if media.file}
        entries = [entry for entry in entries if not (entry.is_unused and entry.file and entry.file.place in used)]
    screened = screen(entries, settings, framing, file_info, on_file)
    if not settings.trigger_word:
        for sample in screened.samples:
            fill_trigger_placeholder(sample.caption, None)  # raises if the caption has a placeholder
    check_validation_controls(rows, screened.control)
    stored_request = listed.stored.committed_request
    with_audio = sound_choice(settings.with_audio, stored_request.recipe if stored_request else None, model)
    screened = with_sound(screened, model, settings.with_audio, file_info, on_file, is_stored=with_audio)
    recipe = make_recipe(settings, model, framing, screened)
    recipe = replace(recipe, with_audio=with_audio)
    _check_whole_blocks(recipe, screened)
    validation = []
    if rows:
        negative = settings.negative_prompt_for(model)
        validation = validation_samples(
            rows, negative, framing, framing.geometry, file_info, i2v=recipe.has("condition")
        )
    # With another trainer's dataset file, the run gets no key and is never found up to date. A flag given at its
    # default value overrides that file, yet has the same key as no flag.
    key = None if trainer.datasets else request.key
    return ScreenedInput(settings, recipe, screened, validation, listed.stored, key, listed.listings, trainer)


def check_usable(input: ScreenedInput) -> None:
    """Refuse an input of which screening has left no sample of its subject."""
    screened = input.screened
    if not all(sample.is_reg for sample in screened.samples):
        return
    summary = input.summary()
    if screened.samples and not screened.left_out:
        raise RequestError("Every clip is for regularisation. Add the subject's clips, or take is_reg off.", summary)
    if not screened.left_out:
        raise RequestError("The input has no samples. docs/reference/inputs.md has the layouts of --input.", summary)
    reasons = Counter(verdict.reason for verdict in screened.left_out)
    example = next(verdict for verdict in screened.left_out if verdict.reason == reasons.most_common(1)[0][0])
    counts = ", ".join(f"{count} {reason}" for reason, count in reasons.most_common())
    what = "Nothing but regularisation" if screened.samples else "Nothing in the input"
    message = f"{what} is usable ({counts}). For example, {example.file_name}: {example.detail}"
    raise WorkError(message, summary) if "failed" in reasons else RequestError(message, summary)


def list_and_screen(request: BuildRequest, executor: Executor, seconds: dict[str, float]) -> ScreenedInput:
    """List the input's files, and screen them by their headers to find the usable samples."""
    with timed(seconds, "download"), executor.progress("list"):
        # Prefect may keep `screen` and its closure alive. The listing may have a million entries, so it is put in a
        # list that `screen` empties, and is freed when screening ends.
        listed = [executor.step("download data", lambda: list_input(request))]
    if listed[0].entries and not listed[0].stored.shards:  # a new dataset is sure to need workers
        executor.expect_jobs()

    def screen() -> ScreenedInput:
        with executor.progress("filter") as meter:
            input = screen_input(listed.pop(), meter.tick)
        check_usable(input)
        return input

    with timed(seconds, "filter"):
        return executor.step("filter", screen)


def _check_whole_blocks(recipe: Recipe, screened: ScreeningResult) -> None:
    """Refuse trajectories that a causal student cannot cut into blocks, before their rollouts are paid for."""
    if not recipe.has("rollout"):
        return
    block = recipe.settings.block_frames
    temporal = recipe.geometry.temporal
    samples = screened.samples if screened.has_clips else screened.samples[:1]  # all prompts get the same size
    for sample in samples:
        length = recipe.latent_shape(sample)[1]
        blocks, remainder = divmod(length, block)
        if remainder:
            nearest = [str((count * block - 1) * temporal + 1) for count in (blocks, blocks + 1) if count]
            raise RequestError(
                f"{(length - 1) * temporal + 1} frames ({sample.file_name}) make {length} latent frames, which a "
                f"causal student cannot cut into blocks of {block}. Use --num-frames {' or '.join(nearest)}, "
                "or --block-frames 1 if the student is not block-causal."
            )


def _is_undecoded(sample: InputSample) -> bool:
    return sample.clip is not None and sample.clip.measures is None


def _verdict_line(subject: InputSample | Verdict, verdict: str, reason: str, detail: str) -> dict[str, Any]:
    about = {"id": subject.id, "file_name": subject.file_name, "caption": subject.caption}
    return about | {"verdict": verdict, "reason": reason, "detail": detail}
