"""An index for a data file of release 0.1.0 whose note is lost, worked out from its rows and the present input.

Such a file records its recipe, but not the bytes of its clips. A row is taken to come from the clip that now has its
id, unless the clip's header, its known metadata or the row's noise seed say otherwise. The shard stays marked
as damaged, so it is written again from its own tensors, into a file that carries its index.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, takewhile
from typing import Any

from fastvideo_core.dataset.metadata_files import Index, IndexedShard, IndexRow, StoredRow
from fastvideo_core.files.rejections import Reason
from fastvideo_core.inputs.samples.sample import Sample, window_id
from fastvideo_core.keys import key_of
from fastvideo_core.media.probe import Correction
from fastvideo_core.preprocess.parts.recipe import BFLOAT16_SUFFIX, PARTS, Part, Recipe, validation_recipe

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


_OF_THE_SOURCE = ("media_type", "duration_sec", "fps")
_OF_THE_WINDOW = ("width", "height", "num_frames")


def reindexed(
    each: IndexedShard, recipe: Recipe, samples: Mapping[str, Sample], metadata_keys: Collection[str]
) -> IndexedShard:
    """Return the shard with an index. `metadata_keys` are those that were committed with the file, if they survive."""
    if each.unindexed is None:
        return each
    stored, rows = each.unindexed
    recipe = recipe.encoding_like(stored)
    recipe = validation_recipe(recipe) if each.shard.is_validation else recipe
    alike = {part.name for part in recipe.parts if _is_made_alike(part, stored, recipe)}
    suffix = BFLOAT16_SUFFIX if stored.get("storage_dtype") == "bfloat16" else ""
    samples = _without_replaced_clips([samples.get(row.values.get("id", "")) for row in rows])
    indexed = []
    for position, row in enumerate(rows):
        unmatched = key_of(each.shard.file, position)  # the key of no sample's part
        id, caption = row.values.get("id") or unmatched, row.values.get("caption")
        keys, input_key = {} if caption is None else {"text": recipe.text_key(caption)}, ""
        if (sample := samples.get(id)) and _has_same_source(row, sample, recipe, metadata_keys):
            sample = sample if caption is None else replace(sample, caption=caption)
            input_key = sample.input_key
            if _has_same_window(row, sample, recipe, stored, metadata_keys):
                keys = recipe.keys(sample) if caption is not None else _of_pixels(recipe, sample)
        checksums = {
            part.name: row.checksums[name] or 0
            for part in PARTS.builtin
            for name in part.columns
            if name in row.checksums
        } or {"text": 0}
        part_keys = {
            part: keys[part].removesuffix(BFLOAT16_SUFFIX) + suffix if part in alike & keys.keys() else unmatched
            for part in checksums
        }
        indexed.append(IndexRow(id, unmatched, input_key, part_keys, checksums))
    return replace(each, index=Index(indexed))


def _without_replaced_clips(samples: Sequence[Sample | None]) -> dict[str, Sample]:
    """A cache that remembers decoding some of a shard's clips would remember the others, had they been the same."""
    present = [sample for sample in samples if sample]
    remembered = [sample for sample in present if not sample.clip or sample.clip.measures]
    return {sample.id: sample for sample in (remembered if any(each.clip for each in remembered) else present)}


def _of_pixels(recipe: Recipe, sample: Sample) -> dict[str, str]:
    keys = recipe.keys(sample)
    return {part.name: keys[part.name] for part in recipe.parts if part.needs_pixels and part.name in keys}


def _is_made_alike(part: Part, stored: Mapping[str, Any], recipe: Recipe) -> bool:
    now, decisive = recipe.as_stored, set[str]()
    if part.name == "latent":
        decisive |= {"latents_normalized", "latent_sampling"}
        decisive |= {"seed"} if recipe.settings.latent_sampling == "sample" else set()
    if part.name == "rollout":
        decisive = now.keys() - {
            "model",
            "on_cuda",
            "vae_convolutions",
            "storage_dtype",
            "extra_columns",
            "kept_columns",
        }
    by_encoder = ("weights", "precision") if part.encoder else ()
    return (
        part.version == stored.get("recipe_version")
        and all(stored.get(name) == now[name] for name in decisive)
        and all(stored.get(name, {}).get(part.encoder) == now[name][part.encoder] for name in by_encoder)
    )


def _agrees(row: StoredRow, values: Mapping[str, Any], names: tuple[str, ...]) -> bool:
    return all(row.values.get(name) in (None, values[name]) for name in names if name in values)


def _has_same_source(row: StoredRow, sample: Sample, recipe: Recipe, metadata_keys: Collection[str]) -> bool:
    if sample.clip is None:
        return True
    was_read = sample.is_identified and (not metadata_keys or f"size:{sample.clip.digest}" in metadata_keys)
    return was_read and _agrees(row, recipe.values(sample), _OF_THE_SOURCE)


def _has_same_window(
    row: StoredRow, sample: Sample, recipe: Recipe, stored: Mapping[str, Any], metadata_keys: Collection[str]
) -> bool:
    if sample.clip is None:
        return True
    was_decoded = not metadata_keys or f"window:{sample.clip.pixels_key}" in metadata_keys
    seeded = ("noise_seed",) if stored.get("seed") == recipe.settings.seed and row.values.get("caption") else ()
    return (
        was_decoded
        and stored.get("fps") == recipe.framing.fps
        and _agrees(row, recipe.values(sample), (*_OF_THE_WINDOW, *seeded))
    )
