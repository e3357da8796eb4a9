"""Decides whether a dataset stores sound, and finds the samples that have some."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fastvideo_core.dataset.schemas import has_extra_column
from fastvideo_core.errors import RequestError
from fastvideo_core.files.rejections import Rejection
from fastvideo_core.inputs.samples.file_info import FileInfoCache, OnFile
from fastvideo_core.inputs.samples.sample import Verdict
from fastvideo_core.inputs.samples.screening import ScreeningResult
from fastvideo_core.models.geometry import AUDIO_LATENT
from fastvideo_core.models.model import Model


def sound_choice(wanted: bool | None, stored_recipe: Mapping[str, Any] | None, model: Model) -> bool:
    """Without --with-audio, a dataset stays as it was begun, since its runs could not resume on other rows."""
    if wanted is not None:
        return model.with_audio(wanted).uses_audio
    if stored_recipe and has_extra_column(stored_recipe, AUDIO_LATENT) and model.family.audio_components:
        model.with_audio(True)  # raises if the model has lost a component, which must not cost the rows their sound
    stored = stored_recipe or {}
    is_begun_without = stored.get("family") == model.family.name and not stored.get("with_audio")
    return model.geometry.audio is not None and not is_begun_without


def with_sound(
    screened: ScreeningResult,
    model: Model,
    wanted: bool | None,
    file_info: FileInfoCache,
    on_file: OnFile,
    *,
    is_stored: bool,
) -> ScreeningResult:
    """Mark the clips whose sound is to be read, or warn that their sound is left out. A still has no sound."""
    if wanted is False or not model.family.audio_components:
        return screened
    videos = [sample.clip for sample in screened.samples if sample.clip and sample.clip.window.frames > 1]
    has_sound = file_info.sound_tracks((clip.file for clip in videos), on_file)
    if not any(has_sound.values()):
        if wanted:
            raise RequestError("None of the input's clips has a sound track. Leave out --with-audio.")
        return screened
    audio = model.with_audio(wanted).geometry.audio  # warns if the model lacks its components for sound
    if not audio:
        return screened
    if not is_stored:
        warning = "The clips' sound is not stored. --with-audio adds it, and encodes no picture again."
        return replace(screened, warnings=[*screened.warnings, warning])

    samples = []
    unread = []
    for sample in screened.samples:
        clip = sample.clip
        outcome = has_sound.get(clip.file, False) if clip and clip.window.frames > 1 else False
        if not isinstance(outcome, bool):
            unread.append(Verdict.failed(sample, outcome.detail if isinstance(outcome, Rejection) else outcome))
        elif outcome and clip:
            samples.append(replace(sample, clip=replace(clip, sample_rate=audio.sample_rate)))
        else:
            samples.append(sample)
    return replace(screened, samples=samples, left_out=[*screened.left_out, *unread])
