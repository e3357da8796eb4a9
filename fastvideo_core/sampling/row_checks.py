"""Refuses prompts that a model cannot generate as requested, and replaces `[trigger]` by the model's trigger word.

A row is one prompt with its options. A student is a distilled model, which samples in a few steps without guidance.
"""

from dataclasses import replace

from fastvideo_core.errors import RequestError
from fastvideo_core.inputs.prompts.prompt_file import ValidationRow
from fastvideo_core.inputs.samples.selection import fill_trigger_placeholder, has_placeholder
from fastvideo_core.inputs.samples.validation_set import check_keyframes_are_taken
from fastvideo_core.media.probe import Window
from fastvideo_core.models.conditions import SOURCES
from fastvideo_core.models.defaults import ENGLISH_NEGATIVE_PROMPT
from fastvideo_core.models.geometry import Geometry
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.schedule import Student
from fastvideo_core.sampling.video_settings import MAX_VIDEO_PIXELS, DraftSettings, SamplingSettings

_MAX_VIDEOS = 100_000
_MAX_TOKENS = 1_000_000  # 81 frames of Wan at 720p have 75,600


def check_row(row: ValidationRow, model: Model, *, is_student: bool) -> None:
    """Refuse a row that has a picture or a guidance_scale_2 that the model cannot use."""
    for source in SOURCES:
        if getattr(row, source.row_field) and not model.accepts(source, is_student=is_student):
            article = "an" if source.row_field[0] in "aeiou" else "a"
            raise RequestError(
                f"{row.where} has {article} {source.row_field}, but {model.name} {source.refusal}. Remove the image, "
                f"or use an {source.kind_of_model} model."
            )
    check_keyframes_are_taken(row, model.geometry)
    if row.options.guidance_scale_2 is not None and len(model.transformers) < 2:
        raise RequestError(f"{row.where} has a guidance_scale_2, but {model.name} has one transformer. Remove it.")


def check_unguided(row: ValidationRow) -> None:
    """Refuse a row that asks for guidance. Call this when a student, and not also its teacher, samples the row."""
    if (row.options.guidance_scale or 1) > 1 or row.options.negative_prompt:
        name = "negative_prompt" if row.options.negative_prompt else "guidance_scale"
        raise RequestError(f"{row.where} has a {name}, but a few-step student samples without guidance. Remove it.")


def check_unshifted(row: ValidationRow, settings: SamplingSettings) -> None:
    if settings.sigmas and row.options.flow_shift:
        raise RequestError(
            f"{row.where} has a flow_shift, but the noise levels are given, and are used as they are. Remove it, or "
            "leave out the sigmas."
        )


def whole_student_of(model: Model) -> Student | None:
    """Return `Student.of(model)`. Refuse a student of two experts that has only one, or whose two do not match."""
    sources = list(model.all_metadata())
    experts = {metadata.expert for metadata in sources if metadata.student}
    if len(model.transformers) > 1 and experts in ({"high"}, {"low"}):
        raise RequestError(
            f"Only the {experts.pop()}-noise expert is a student here, and the other cannot take so few steps. "
            "Give the finished run that holds high/ and low/, or the LoRAs of both experts."
        )
    students = {Student.from_stored(metadata.student) for metadata in sources if metadata.student and metadata.expert}
    if len(students) > 1:
        raise RequestError("The two experts were distilled for different steps. Give the LoRAs of one finished run.")
    return Student.of(model)


def check_student_settings(settings: SamplingSettings, model: Model, student: Student) -> None:
    """Refuse the guidance, solver, draft and step flags, which a student would ignore."""
    # Accept any default negative prompt. The .json beside a student's video lists one, and users rerun those settings.
    defaults = ("", model.family.negative_prompt_of(model), ENGLISH_NEGATIVE_PROMPT)
    if (settings.guidance_scale or 1) > 1 or settings.negative_prompt_for(model) not in defaults:
        raise RequestError(
            "A few-step student samples without guidance. Leave out --guidance-scale and --negative-prompt."
        )
    if settings.solver:
        raise RequestError(
            "A few-step student has no solver: each step predicts the video, and noises it afresh. Leave out --solver."
        )
    if isinstance(settings, DraftSettings) and settings.draft:
        raise RequestError("A few-step student has no steps to skip. Leave out --draft.")
    if settings.num_inference_steps not in (None, len(student.timesteps)):
        raise RequestError(
            f"This student takes {len(student.timesteps)} steps. Leave out --num-inference-steps, or give other noise "
            "levels with --sigmas."
        )


def check_video_count(count: int) -> None:
    if count > _MAX_VIDEOS:
        raise RequestError(
            f"The request is for {count:,} videos, past the limit of {_MAX_VIDEOS:,}. Split the prompts over several "
            "commands, or ask for fewer videos."
        )


def check_video_size(where: str, window: Window, geometry: Geometry) -> None:
    """Refuse a video with too many tokens or pixels. `where` names the row in the error."""
    tokens = geometry.tokens(geometry.latent_shape(window.frames, window.height, window.width))
    if tokens > _MAX_TOKENS or window.frames * window.height * window.width > MAX_VIDEO_PIXELS:
        raise RequestError(
            f"{where}: {window.frames:,} frames of {window.width}x{window.height} are past the limit of "
            f"{_MAX_TOKENS:,} tokens or {MAX_VIDEO_PIXELS:,} pixels. Lower num_frames, height or width."
        )


def trigger_words(model: Model) -> list[str]:
    """A LoRA of strength 0 counts only if nothing else has a word, so that one prompt serves at every strength."""
    has_word = any(metadata.trigger_word for metadata in model.all_metadata())
    sources = model.all_metadata(at_any_strength=not has_word)
    return list(dict.fromkeys(metadata.trigger_word for metadata in sources if metadata.trigger_word))


def trigger_word_of(model: Model) -> str | None:
    words = trigger_words(model)
    return words[0] if len(words) == 1 else None


def _fill_placeholder(text: str, model: Model, where: str) -> str:
    """Replace `[trigger]`, which must never be encoded as text, by the model's trigger word."""
    words = trigger_words(model)
    if len(words) > 1 and has_placeholder(text):
        raise RequestError(
            f"{where} has [trigger], but the model and its LoRAs have several trigger words: {', '.join(words)}. "
            "Write those that you mean in its place."
        )
    remedy = f"Neither the model nor a LoRA on it records one, so write the word itself in its place ({where})."
    return fill_trigger_placeholder(text, trigger_word_of(model), remedy)


def fill_trigger_word(row: ValidationRow, model: Model, negative_prompt: str | None) -> ValidationRow:
    """Replace `[trigger]` in the row's prompt and its negative prompt, which defaults to `negative_prompt`."""
    options = row.options
    if options.negative_prompt is not None:
        options = replace(options, negative_prompt=_fill_placeholder(options.negative_prompt, model, row.where))
    elif negative_prompt and has_placeholder(negative_prompt):
        options = replace(options, negative_prompt=_fill_placeholder(negative_prompt, model, "--negative-prompt"))
    return replace(row, caption=_fill_placeholder(row.caption, model, row.where), options=options)
