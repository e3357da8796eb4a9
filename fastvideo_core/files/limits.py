"""Upper limits on inputs and settings, which stop a faulty file or a typo from exhausting memory or time.

Every limit lies well above real use.
"""

MAX_FRAME_PIXELS = 16384 * 16384
MAX_CAPTION_CHARACTERS = 100_000
MAX_CAPTION_FILE_BYTES = 4 << 20

# An archive member is refused only if it both expands by more than this factor and is larger than these bytes.
MAX_MEMBER_EXPANSION = 1000
MEMBER_GRACE_BYTES = 64 << 20
MAX_ARCHIVE_MEMBERS = 10_000_000
MAX_ARCHIVE_NESTING = 3
MAX_FOLDER_NESTING = 200

# For tables, lists of prompts or paths, and validation files. In parquet and Arrow, only the columns read count.
MAX_TABLE_BYTES = 4 << 30
MAX_TABLE_ROWS = 50_000_000

# For config files and single settings. A YAML alias counts as the value that it expands to.
MAX_CONFIG_BYTES = 16 << 20
MAX_VALUES = 1_000_000
MAX_NESTING = 32
MAX_SETTING_CHARACTERS = 100_000
TOO_DEEP = f"it is nested past the limit of {MAX_NESTING} levels"
TOO_MANY = f"it is past the limit of {MAX_VALUES:,} values"

MIN_GPU_SHARE = 0.001

_MAX_NUMBER = 2**63 - 1
# The allowed magnitudes of numeric settings. Each key lists the settings that share a range.
_RANGES: dict[str, tuple[float, float]] = {
    "seed": (0, 2**128),
    "max_grad_norm": (0, 3e38),  # a huge value turns clipping off
    "max_height max_width height width num_height num_width min_resolution": (0, 16384),
    "num_frames frame_buckets preview_frames num_latent_t block_frames": (0, 100_000),
    "num_inference_steps reference_steps step_counts validation_sampling_steps": (0, 10_000),
    "train_fps fps speed_factor flow_shift validation_flow_shift": (0.001, 10_000),
    "guidance_scale guidance_scale_2 validation_guidance_scale validation_guidance_scale_2": (0, 10_000),
    "commit_seconds decode_timeout lease_seconds stall_seconds": (0, 1_000_000_000),
    "nproc_per_node dataloader_num_workers": (0, 1024),
    "workers nnodes num_gpus sp_size hsdp_replicate_dim hsdp_shard_dim": (0, 100_000),
    "lora_rank previews": (0, 100_000),
    "preprocess_video_batch_size text_batch_size train_batch_size gradient_accumulation_steps": (0, 1_000_000),
    "retries look_ahead balance_packs": (0, 1_000_000),
    "pack_tokens max_tokens": (0, 1_000_000_000),
}
_RANGE_BY_NAME = {name: span for names, span in _RANGES.items() for name in names.split()}


def check_number(name: str, value: float) -> None:
    """Raise ValueError if the magnitude of a numeric setting is outside the range allowed for that setting."""
    minimum, maximum = _RANGE_BY_NAME.get(name, (0, _MAX_NUMBER))
    if abs(value) > maximum:
        raise ValueError(f"it is past the limit of {maximum:,}")
    if abs(value) < minimum:
        raise ValueError(f"it is under the limit of {minimum:,}")


def check_extent(value: object) -> None:
    """Raise ValueError if a nested value is too deep or too large. Cycles and repeated aliases are caught quickly."""
    pending = [(value, 0)]
    count = 1
    characters = 0
    while pending:
        item, depth = pending.pop()
        if isinstance(item, str | bytes):
            characters += len(item)
        elif isinstance(item, dict | list | tuple | set):
            count += len(item)
            if depth >= MAX_NESTING:
                raise ValueError(TOO_DEEP)
            if count > MAX_VALUES:
                raise ValueError(TOO_MANY)
            children = [*item, *item.values()] if isinstance(item, dict) else item
            pending += [(child, depth + 1) for child in children]
        if characters > MAX_CONFIG_BYTES:
            raise ValueError(f"it is past the limit of {MAX_CONFIG_BYTES:,} characters")
