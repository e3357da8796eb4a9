"""The keys of other trainers' dataset files: which become settings, which are harmless, and which are refused."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

from fastvideo_core.config.settings import describe_validation_error, suggest_name
from fastvideo_core.downsample import shorten
from fastvideo_core.errors import RequestError
from fastvideo_core.inputs.entry import Entry, Unused
from fastvideo_core.inputs.samples.folder_settings import FolderSettings

TABLE_KEYS = ("video_jsonl_file", "image_jsonl_file", "metadata_file", "dataset_file")
FOLDER_KEYS = ("video_directory", "image_directory", "image_dir", "path", "folder_path", "data_root")

Count = Annotated[int, Field(gt=0, le=100_000)]
Pair = tuple[Count, Count]
Ratio = Annotated[float, Field(ge=0.01, le=100)]

# `layouts.trainer_configs` applies these keys as it lists the clips.
_LISTING_KEYS = {
    *TABLE_KEYS,
    *FOLDER_KEYS,
    *"caption_extension caption_prefix caption_suffix class_tokens id_token remove_common_llm_caption_prefixes".split(),
    *"caption_ext caption_type default_caption mask_path".split(),
}
_HARMLESS_KEYS = {
    # Caches, debugging and the order of listing.
    *"cache_directory cache_info debug_dataset online_captions shuffle_metadata dataset_type".split(),
    *"cache_latents cache_latents_to_disk cache_tensors_to_disk cache_text_embeddings num_workers debug".split(),
    *"cache_latents_num_workers load_image_when_caching_latents prefetch_factor fast_image_size".split(),
    # These only adjust a feature that is itself refused when it is turned on.
    *"keep_tokens keep_tokens_separator caption_separator token_warmup_min cache_shuffle_delimiter".split(),
    *"validation_seed no_resize_control control_resolution fp_latent_window_size full_size_control_images".split(),
    *"random_triggers_max replay_transforms".split(),
    # Sound always keeps its speed, and so its pitch.
    "audio_preserve_pitch",
    # --preprocess-task decides whether a model is given the first frame.
    "do_i2v",
    # Each clip is retimed by its own timestamps, and resized and cropped to the multiples that the model needs.
    *"source_fps bucket_reso_steps reshape_mode".split(),
    *"fps bucket_tolerance trim_auto_frame_count_tail".split(),
}
# Features that fvflow lacks, with the keys that turn them on. Such a key is accepted if it is false, zero or empty.
_UNSUPPORTED = {
    "takes masks from another place than mask_path": "default_mask_file alpha_mask",
    "swaps a mask's black and white": "invert_mask",
    "trains on control inputs": (
        "control_directory control_path control_path_1 control_path_2 control_path_3 controls conditioning_data_dir "
        "inpaint_path unconditional_path clip_image_path"
    ),
    "trains towards the base model's own prediction": "prior_reg diff_output_preservation",
    "changes captions at random": (
        "shuffle_caption shuffle_tags cache_shuffle_num enable_wildcard secondary_separator token_warmup_step "
        "caption_tag_dropout_rate caption_dropout_every_n_epochs shuffle_tokens token_dropout_rate "
        "random_triggers"
    ),
    "augments pictures": (
        "flip_aug color_aug random_crop face_crop_aug_range flip_x flip_y random_scale augments augmentations"
    ),
    "is for another kind of model": "multiple_target fp_1f_clean_indices fp_1f_target_index fp_1f_no_post",
    "sets a share of the clips aside": "validation_split subsample_ratio",
}
_PURPOSES = {key: purpose for purpose, keys in _UNSUPPORTED.items() for key in keys.split()}


class DatasetOptions(BaseModel):
    """The keys of a dataset file that become fvflow's settings. None means that the file leaves the key out."""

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
    is_reg: bool = False
    prior_loss_weight: float = 1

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

    # ai-toolkit. `layouts.trainer_configs` gives its resolution and its buckets the names that others have for them.
    num_frames: Count | None = None
    auto_frame_count: bool = False
    shrink_video_to_frames: bool = True
    mask_min_value: float = Field(0, ge=0, le=1)
    trigger_word: str | None = None
    do_audio: bool | None = None
    audio_normalize: bool = False
    reg_weight: float = 1
    network_weight: Literal[1] = 1
    loss_multiplier: Literal[1] = 1


@dataclass(frozen=True, eq=False)
class TrainerDataset:
    """One dataset of another trainer's file, with the keys that it inherits."""

    config_name: str
    keys: Mapping[str, Any]  # the dataset's keys and values in the file
    clips: FolderSettings  # which clips it has: only `path` and `only` are set
    mask_path: str | None
    has_videos: bool

    @property
    def name(self) -> str:
        return next(str(self.keys[key]) for key in (*FOLDER_KEYS, *TABLE_KEYS) if key in self.keys)

    def options(self) -> DatasetOptions:
        """Return the keys that become settings, and refuse any key that would have no effect."""
        known_keys = {*_LISTING_KEYS, *_HARMLESS_KEYS, *DatasetOptions.model_fields}
        problems = []
        for key, value in self.keys.items():
            if key in _PURPOSES and value:
                problems.append(f"{key} {_PURPOSES[key]}, which fvflow cannot do.")
            elif key not in known_keys and key not in _PURPOSES:
                problems.append(f"fvflow does not know the key {shorten(key, 100)}.{suggest_name(key, known_keys)}")
        if problems:
            remedy = "Remove each such key from the file to go on without it."
            raise RequestError(f"In {self.config_name}, {' '.join(problems[:20])} {remedy}")
        try:
            options = DatasetOptions.model_validate(self.keys)
        except ValidationError as error:
            problem = describe_validation_error(error, lambda place: place.partition(".")[0])
            raise RequestError(f"Cannot use {self.config_name}. {problem} Correct or remove that key.") from None
        if options.do_audio and options.audio_normalize:
            raise RequestError(f"In {self.config_name}, audio_normalize is on, and sound keeps its level. Remove it.")
        for key in ("prior_loss_weight", "reg_weight"):
            if options.is_reg and getattr(options, key) != 1:
                raise RequestError(
                    f"In {self.config_name}, {key} is not 1, the only weight that fvflow has. Remove it."
                )
        return options


@dataclass(frozen=True, slots=True)
class TrainerConfig(Unused):
    """Another trainer's parsed dataset file. It travels among the entries as a notice, for `TrainerSettings.of`."""

    datasets: tuple[TrainerDataset, ...] = ()


def without_configs(entries: Sequence[Entry]) -> list[Entry]:
    return [entry for entry in entries if not isinstance(entry.problem, TrainerConfig)]
