"""The keys of other trainers' dataset files: those that take effect, those that change nothing, and the rest."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

from fastvideo_core.config.settings import explain, nearest_name
from fastvideo_core.downsample import shortened
from fastvideo_core.errors import RequestError
from fastvideo_core.files.file import File
from fastvideo_core.inputs.entry import Unused

TABLE_KEYS = ("video_jsonl_file", "image_jsonl_file", "metadata_file", "dataset_file")
FOLDER_KEYS = ("video_directory", "image_directory", "image_dir", "path", "data_root")

Count = Annotated[int, Field(gt=0, le=100_000)]
Pair = tuple[Count, Count]
Ratio = Annotated[float, Field(ge=0.01, le=100)]

# The layout applies these as it lists the clips.
_LISTING_KEYS = {
    *TABLE_KEYS,
    *FOLDER_KEYS,
    *"caption_extension caption_prefix caption_suffix class_tokens id_token remove_common_llm_caption_prefixes".split(),
}
_HARMLESS_KEYS = {
    # Caches, debugging and the order of listing.
    *"cache_directory cache_info debug_dataset online_captions shuffle_metadata dataset_type".split(),
    # These only adjust something that is refused when it is turned on.
    *"keep_tokens keep_tokens_separator caption_separator token_warmup_min cache_shuffle_delimiter".split(),
    *"prior_loss_weight validation_seed no_resize_control control_resolution fp_latent_window_size".split(),
    # Each clip is retimed by its own timestamps, and resized and cropped to the multiples that the model needs.
    *"source_fps bucket_reso_steps reshape_mode".split(),
}
# What fvflow does not do, with the keys that ask for it. They are accepted while they are off.
_UNSUPPORTED = {
    "masks the loss": "mask_path default_mask_file alpha_mask",
    "trains on control inputs": "control_directory control_path conditioning_data_dir",
    "marks regularisation images": "is_reg",
    "changes captions at random": (
        "shuffle_caption shuffle_tags cache_shuffle_num enable_wildcard secondary_separator token_warmup_step "
        "caption_tag_dropout_rate caption_dropout_every_n_epochs"
    ),
    "augments pictures": "flip_aug color_aug random_crop face_crop_aug_range",
    "is for another kind of model": "multiple_target fp_1f_clean_indices fp_1f_target_index fp_1f_no_post",
    "sets a share of the clips aside": "validation_split subsample_ratio",
}
_PURPOSES = {key: purpose for purpose, keys in _UNSUPPORTED.items() for key in keys.split()}


class DatasetOptions(BaseModel):
    """The keys that become fvflow's settings. One that the file leaves out is None."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    # musubi-tuner and kohya's sd-scripts. A pair is a width and a height.
    resolution: Count | Pair | None = None
    enable_bucket: bool | None = None
    bucket_no_upscale: bool = False
    min_bucket_reso: Count | None = None
    max_bucket_reso: Count | None = None
    target_frames: list[Count] | None = Field(None, min_length=1)
    frame_extraction: Literal["head", "chunk", "slide", "uniform", "full"] | None = None
    frame_stride: Count = 1
    frame_sample: Count = 1
    max_frames: Count = 129
    num_repeats: Count = 1
    batch_size: PositiveInt | None = None
    caption_dropout_rate: float | None = Field(None, ge=0, le=1)
    network_multiplier: Literal[1] = 1

    # diffusion-pipe
    resolutions: list[Count | Pair] | None = Field(None, min_length=1)
    enable_ar_bucket: bool | None = None
    ar_buckets: list[Ratio | tuple[PositiveFloat, PositiveFloat]] | None = None
    min_ar: Ratio = 0.5
    max_ar: Ratio = 2.0
    num_ar_buckets: int | None = Field(None, gt=0, le=1000)
    size_buckets: list[tuple[Count, Count, Count]] | None = None  # width, height, frames
    frame_buckets: list[Count] | None = None
    skip_empty_caption: Literal[True] = True

    # finetrainers
    video_resolution_buckets: list[tuple[Count, Count, Count]] | None = None  # frames, height, width
    image_resolution_buckets: list[Pair] | None = None  # height, width


@dataclass(frozen=True, eq=False)
class TrainerDataset:
    """One dataset of another trainer's file, with the keys that it inherits."""

    config_name: str
    keys: Mapping[str, Any]
    files: frozenset[File]

    @property
    def name(self) -> str:
        return next(str(self.keys[key]) for key in (*FOLDER_KEYS, *TABLE_KEYS) if key in self.keys)

    def options(self) -> DatasetOptions:
        """Return the keys that become settings, and refuse any key that would have no effect."""
        known = {*_LISTING_KEYS, *_HARMLESS_KEYS, *DatasetOptions.model_fields}
        problems = []
        for key, value in self.keys.items():
            if key in _PURPOSES and value:
                problems.append(f"{key} {_PURPOSES[key]}, which fvflow cannot do.")
            elif key not in known and key not in _PURPOSES:
                problems.append(f"fvflow does not know the key {shortened(key, 100)}.{nearest_name(key, known)}")
        if problems:
            said = " ".join(problems[:20])
            raise RequestError(f"In {self.config_name}, {said} Remove each such key from the file to go on without it.")
        try:
            return DatasetOptions.model_validate(self.keys)
        except ValidationError as error:
            problem = explain(error, lambda place: place.partition(".")[0])
            raise RequestError(f"Cannot use {self.config_name}. {problem} Correct or remove that key.") from None


@dataclass(frozen=True, slots=True)
class TrainerConfig(Unused):
    """Stands among an input's entries for the dataset file that listed them, so that its settings reach screening."""

    datasets: tuple[TrainerDataset, ...] = ()
    common_repeats: int = 1  # the factor of every dataset's repeats that the entries do not hold as copies
