"""Measures a comparison's videos against the clips that the run was trained on, and against the base model's videos."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from fastvideo_core.downsample import evenly_spaced
from fastvideo_core.evaluation.copies import ClipOutlines
from fastvideo_core.evaluation.scoring.groups import MIN_GROUPS
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.measures.features import FeatureStore, Kind, VideoFeatures
from fastvideo_core.measures.scores import References, text_alignment
from fastvideo_core.sampling.cases import Case, DatasetRow

CLIP_FEATURES: tuple[Kind, ...] = ("movement", "pictures")  # no clip is compared with a text
_MAX_REFERENCES = 32  # each costs a pass of the VAE's decoder
_FROZEN_SHARE = 0.2  # of the expected motion
_MIN_EXPECTED_MOTION = 1  # in percent of the shorter side per second. A fifth of it is about the noise of the flow


@dataclass(frozen=True)
class VideoTraits:
    """What is stored about one generated video."""

    features: VideoFeatures
    outline: str


def reference_rows(trained: Sequence[DatasetRow]) -> list[DatasetRow]:
    """Choose the training rows that are decoded and measured. The others have only an outline."""
    return evenly_spaced(trained, _MAX_REFERENCES)


class TrainingClips:
    """A run's training clips, which may be stills. `outlines` has the name and the outline of each of the `rows`."""

    def __init__(self, features: FeatureStore, rows: Sequence[DatasetRow], outlines: Sequence[Sequence[str]]) -> None:
        references = reference_rows(rows)
        clips = concurrently(lambda row: features.read(row.key), references)
        self._positions = [rows.index(row) for row in references]
        self._outlines = ClipOutlines(outlines) if outlines else None
        takes = [row.take for row in references]
        if len(set(takes)) < MIN_GROUPS:  # as in `evaluate`, each clip then counts by itself
            takes = list(range(len(references)))
        self._references = References(clips, takes) if clips and "picture_model" in features.models else None
        motions = [clip.movement.motion for clip in clips if clip.movement]
        self._usual_motions = [median(motions)] if motions else []

    def measure(self, video: VideoTraits, of_base: VideoTraits, case: Case) -> dict[str, Any]:
        """Return a `GridCell`'s measured fields. `of_base` is the base model's video of the same prompt and noise."""
        fields: dict[str, Any] = {}
        measures = {"text_alignment": text_alignment(video.features)}
        if self._references:
            measures["likeness"] = self._references.likeness(video.features)
        if video.features.movement and of_base.features.movement:
            # A snapshot may be as calm as its clips are, or as the base model is for this prompt.
            expected = max(min([of_base.features.movement.motion, *self._usual_motions]), _MIN_EXPECTED_MOTION)
            measures["motion"] = video.features.movement.motion
            share = video.features.movement.motion / expected
            fields |= {"motion_share": share, "is_frozen": share < _FROZEN_SHARE}
        if self._outlines and not case.has_control:  # with a clip's control, that clip is the right answer
            nearest = self._outlines.nearest(video.outline, of_base.outline)
            # A video that starts from a clip's frame rightly looks like that clip, so only its course can show a copy.
            if self._references and not case.has_pictures:
                by_content = self._references.nearest(video.features, of_base.features)
                by_content = replace(by_content, index=self._positions[by_content.index])
                nearest = max(nearest, by_content, key=lambda clip: clip.copying)
            measures["copying"] = nearest.copying
            fields |= {"nearest_clip": self._outlines.names[nearest.index], "is_copy": nearest.is_copy}
        return fields | {"measures": {name: value for name, value in measures.items() if value is not None}}
