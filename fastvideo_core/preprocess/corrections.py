"""The stored rows that were made by a reading which has since been corrected, and what to tell of them."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import count, takewhile

from fastvideo_core.dataset.metadata_files import IndexRow
from fastvideo_core.files.rejections import Reason
from fastvideo_core.inputs.samples.sample import Sample, window_id
from fastvideo_core.media.probe import Correction
from fastvideo_core.preprocess.parts.recipe import Recipe

_WHY = {
    "range": "their table's time ranges are now followed",
    "crop": "their table's crops are now followed",
    "held_out": "they are of a test or validation split",
    "thumbnail": "they are thumbnails of videos",
    "other_column": "their rows' videos are now read, and not the pictures",
    Reason.SHAPE_CHANGES: "their frames change shape, and were stretched",
    Reason.STILL: "a model that is given the first frame learns nothing from a still",
    Correction.FLOAT_LEVELS: "floating-point pictures were read as black",
    Correction.DEINTERLACED: "interlaced video is now deinterlaced",
    Correction.TONE_MAPPED: "HDR is now tone-mapped",
    Correction.APERTURE: "their clean aperture is now applied",
    Correction.MATRIX: "their colour matrix is now converted",
    Correction.BT709: "untagged HD is now read as BT.709",
    Correction.FALLBACK_PICTURE: "an animation's fallback picture was taken for a frame",
    Correction.CLOCK: "their clock jumps, which froze the picture",
    Correction.SEEK: "a seek gave other frames than a full decode",
}


def misread_rows(misread: Mapping[str, str], stored: Collection[str]) -> dict[str, str]:
    """Find the stored rows of the misread entries: each entry's windows, from the first."""
    return {
        row: why
        for id, why in misread.items()
        for row in takewhile(stored.__contains__, (window_id(id, number) for number in count()))
    }


def correction_of(row: IndexRow, part: str, sample: Sample, recipe: Recipe) -> str | None:
    """Name the correction without which the sample would still have the row's part."""
    if (clip := sample.clip) is None or not sample.is_identified or not clip.corrections:
        return None
    asked = replace(clip, window=replace(clip.window, corrections=()))
    for earlier in (asked, replace(asked, probe=replace(clip.probe, corrections=()))):
        if recipe.keys(replace(sample, clip=earlier)).get(part) == row.part_keys[part]:
            return next(each for each in clip.corrections if each not in earlier.corrections)
    return None


def correction_notices(corrected: Mapping[str, int]) -> Iterator[str]:
    for why, rows in corrected.items():
        yield f"{rows:,} stored row{'s are' if rows > 1 else ' is'} rebuilt or removed, because {_WHY[why]}."
