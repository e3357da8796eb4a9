"""Plans for stored rows that the current code would not have written in the same way.

Rows are rebuilt, with a notice, if the release that stored them misread their input. A data file of release 0.1.0 has
no copy of its index. If that index is lost, a new one is worked out from the file's rows and the current input.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import count, takewhile
from typing import Any

from fastvideo_core.dataset.metadata_files import Index, IndexedShard, IndexRow, StoredRow
from fastvideo_core.files.rejections import Reason
from fastvideo_core.inputs.samples.sample import InputSample, window_id
from fastvideo_core.keys import key_of
from fastvideo_core.media.probe import Correction
from fastvideo_core.preprocess.parts.choosing import validation_recipe
from fastvideo_core.preprocess.parts.recipe import BFLOAT16_SUFFIX, PARTS, Part, Recipe

_SOURCE_COLUMNS = ("media_type", "duration_sec", "fps")
_WINDOW_COLUMNS = ("width", "height", "num_frames")
_IRRELEVANT_TO_ROLLOUTS = {"model", "on_cuda", "vae_convolutions", "storage_dtype", "extra_columns", "kept_columns"}
CORRECTION_REASONS = {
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


def misread_rows(misread: Mapping[str, str], stored_ids: Collection[str]) -> dict[str, str]:
    """Map the id of each stored window of a misread input to the name of the correction."""
    rows = {}
    for input_id, correction in misread.items():
        window_ids = (window_id(input_id, number) for number in count())
        rows.update(dict.fromkeys(takewhile(stored_ids.__contains__, window_ids), correction))
    return rows


def correction_of(row: IndexRow, part: str, sample: InputSample, recipe: Recipe) -> str | None:
    """Name the decoding correction that changed the key of the row's part, if one did."""
    clip = sample.clip
    if clip is None or not sample.is_hashed or not clip.corrections:
        return None
    old_window = replace(clip, window=replace(clip.window, corrections=()))
    old_window_and_probe = replace(old_window, probe=replace(clip.probe, corrections=()))
    for old_clip in (old_window, old_window_and_probe):
        if recipe.keys(replace(sample, clip=old_clip)).get(part) == row.part_keys[part]:
            return next(correction for correction in clip.corrections if correction not in old_clip.corrections)
    return None


def rebuild_index(
    shard: IndexedShard, recipe: Recipe, samples: Mapping[str, InputSample], metadata_keys: Collection[str]
) -> IndexedShard:
    """Rebuild a shard's lost index. `metadata_keys` are the stored input metadata's keys, or empty if that is lost.

    The file records its recipe, but not the bytes of its clips. A row is taken to come from the clip that now has its
    id, unless the clip's header, its cached metadata or the row's noise seed say otherwise. The shard stays marked as
    damaged, so it is written again from its own tensors, into a file that carries its index.
    """
    if shard.unindexed is None:
        return shard
    stored_recipe, rows = shard.unindexed
    recipe = recipe.with_encoding_of(stored_recipe)
    if shard.shard.is_validation:
        recipe = validation_recipe(recipe)
    reusable = {part.name for part in recipe.parts if _has_same_settings(part, stored_recipe, recipe)}
    pixel_parts = {part.name for part in recipe.parts if part.needs_pixels}
    suffix = BFLOAT16_SUFFIX if stored_recipe.get("storage_dtype") == "bfloat16" else ""
    samples = _without_replaced_clips([samples.get(row.values.get("id", "")) for row in rows])
    index_rows = []
    for position, row in enumerate(rows):
        unmatched_key = key_of(shard.shard.file, position)  # equals the key of no sample's part
        row_id = row.values.get("id") or unmatched_key
        caption = row.values.get("caption")
        keys = {} if caption is None else {"text": recipe.text_key(caption)}
        input_key = ""
        sample = samples.get(row_id)
        if sample and _has_same_source(row, sample, recipe, metadata_keys):
            if caption is not None:
                sample = replace(sample, caption=caption)
            input_key = sample.input_key
            if _has_same_window(row, sample, recipe, stored_recipe, metadata_keys):
                keys = recipe.keys(sample)
                if caption is None:  # only the parts made from pixels can be matched
                    keys = {name: key for name, key in keys.items() if name in pixel_parts}
        checksums = _part_checksums(row)
        part_keys = dict.fromkeys(checksums, unmatched_key)
        for name in reusable.intersection(keys, checksums):
            part_keys[name] = keys[name].removesuffix(BFLOAT16_SUFFIX) + suffix
        index_rows.append(IndexRow(row_id, unmatched_key, input_key, part_keys, checksums))
    return replace(shard, index=Index(index_rows))


def _without_replaced_clips(samples: Sequence[InputSample | None]) -> dict[str, InputSample]:
    """Key samples by id. If some clips have cached measures, drop those without any: their files were replaced."""
    present = [sample for sample in samples if sample]
    cached = [sample for sample in present if not sample.clip or sample.clip.measures]
    unchanged = cached if any(sample.clip for sample in cached) else present
    return {sample.id: sample for sample in unchanged}


def _part_checksums(row: StoredRow) -> dict[str, int]:
    checksums = {}
    for part in PARTS.builtin:
        for column in part.columns:
            if column in row.checksums:
                checksums[part.name] = row.checksums[column] or 0
    return checksums or {"text": 0}


def _has_same_settings(part: Part, stored: Mapping[str, Any], recipe: Recipe) -> bool:
    current = recipe.as_stored
    names: set[str] = set()
    if part.name == "latent":
        names = {"latents_normalized", "latent_sampling"}
        if recipe.settings.latent_sampling == "sample":
            names.add("seed")
    elif part.name == "rollout":
        names = current.keys() - _IRRELEVANT_TO_ROLLOUTS
    per_encoder = ("weights", "precision") if part.encoder else ()
    return (
        part.version == stored.get("recipe_version")
        and all(stored.get(name) == current[name] for name in names)
        and all(stored.get(name, {}).get(part.encoder) == current[name][part.encoder] for name in per_encoder)
    )


def _columns_match(row: StoredRow, values: Mapping[str, Any], names: tuple[str, ...]) -> bool:
    return all(row.values.get(name) in (None, values[name]) for name in names if name in values)


def _has_same_source(row: StoredRow, sample: InputSample, recipe: Recipe, metadata_keys: Collection[str]) -> bool:
    if sample.clip is None:
        return True
    was_read = sample.is_hashed and (not metadata_keys or f"size:{sample.clip.digest}" in metadata_keys)
    return was_read and _columns_match(row, recipe.values(sample), _SOURCE_COLUMNS)


def _has_same_window(
    row: StoredRow, sample: InputSample, recipe: Recipe, stored: Mapping[str, Any], metadata_keys: Collection[str]
) -> bool:
    if sample.clip is None:
        return True
    was_decoded = not metadata_keys or f"window:{sample.clip.pixels_key}" in metadata_keys
    seed_columns = ("noise_seed",) if stored.get("seed") == recipe.settings.seed and row.values.get("caption") else ()
    return (
        was_decoded
        and stored.get("fps") == recipe.framing.fps
        and _columns_match(row, recipe.values(sample), (*_WINDOW_COLUMNS, *seed_columns))
    )
