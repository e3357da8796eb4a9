"""Tests the public API for building, writing, reading and collating dataset rows."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from fastvideo_core import SCHEMAS, build_row, collate, open_dataset, write_rows
from fastvideo_core.files.storage import Storage


def ones(*shape):
    return np.ones(shape)


# A valid row with three references: an image, a video with sound, and an audio clip.
REF2VA_ROW = {
    "id": "r",
    "text_embedding": ones(3, 5120),
    "text_token_tags": np.array([0, 1, 1]),
    "reference_video_latent_rows": ones(2 + 12, 96),
    "reference_audio_latent_rows": ones(2 * (5 + 7), 32),
    "reference_noise_seed": 0,
    "reference_media_types": ["image", "video", "audio"],
    "reference_has_audio": [False, True, True],
    "reference_num_latent_frames": [1, 3, 0],
    "reference_latent_heights": [2, 4, 0],
    "reference_latent_widths": [4, 4, 0],
    "reference_num_audio_latents": [0, 5, 7],
}
LIST_FIELDS = [name for name, value in REF2VA_ROW.items() if isinstance(value, list)]
TEXT_ROW = {"id": "a", "text_embedding": ones(2, 4)}


def example_row(schema):
    generator = torch.Generator().manual_seed(0)
    tensors = {
        column.name: torch.randn([dim if isinstance(dim, int) else 2 for dim in column.dims], generator=generator)
        for column in SCHEMAS[schema].tensors
    }
    return build_row(schema, **(REF2VA_ROW if schema == "ref2va" else {"id": "a", "caption": "猫", **tensors}))


@pytest.mark.parametrize("schema", SCHEMAS)
def test_row_of_every_schema_round_trips(output, schema):
    row = example_row(schema)
    write_rows(f"{output}/a.parquet", schema, [row, row | {"id": "b"}])
    dataset = open_dataset(output)
    assert dataset.schema.name == schema
    assert dataset.column("id") == [row["id"], "b"]
    read = dataset[0]
    for name, value in row.items():
        assert torch.equal(read[name], value) if isinstance(value, torch.Tensor) else read[name] == value


def test_invalid_row_leaves_no_file_behind(output):
    with pytest.raises(ValueError, match="text_embedding holds NaN"):
        write_rows(f"{output}/a.parquet", "text_only", [TEXT_ROW, TEXT_ROW | {"text_embedding": ones(2, 4) * np.nan}])
    assert Storage(output).sizes("") == {}


def test_collate_keeps_the_dtype_and_pads_text_with_an_attention_mask(tmp_path):
    rows = [{"id": str(count), "text_embedding": torch.full((count, 2), 1.5, dtype=torch.bfloat16)} for count in (1, 3)]
    write_rows(tmp_path / "a.parquet", "text_only", rows)

    # 1.5 in little-endian bfloat16 is c0 3f.
    assert pq.read_table(tmp_path / "a.parquet")["text_embedding_bytes"][0].as_py() == b"\xc0\x3f" * 2
    batch = collate(open_dataset(tmp_path / "a.parquet")[:], text_length=4)
    assert batch["text_embedding"].dtype == torch.bfloat16
    assert batch["text_embedding"][:, :, 0].tolist() == [[1.5, 0, 0, 0], [1.5, 1.5, 1.5, 0]]
    assert batch["text_attention_mask"].tolist() == [[1, 0, 0, 0], [1, 1, 1, 0]]


@pytest.mark.parametrize(("tokens", "padded"), [(3, 512), (1024, 1024)])
def test_collate_pads_short_text_to_512_tokens_and_does_not_truncate_longer_text(tokens, padded):
    batch = collate([{"id": "a", "text_embedding": torch.ones(tokens, 2)}])
    assert batch["text_embedding"].shape == (1, padded, 2)
    assert batch["text_attention_mask"].sum() == tokens


def test_missing_column_is_named_in_the_error(tmp_path):
    write_rows(tmp_path / "a.parquet", "t2v", [example_row("t2v")])
    with pytest.raises(ValueError, match="lacks the column first_frame_latent_bytes"):
        open_dataset(tmp_path, "i2v")
    with pytest.raises(ValueError, match="Row b has no clip_feature"):
        collate([example_row("i2v"), example_row("i2v") | {"id": "b", "clip_feature": None}])


def test_matrixgame2_requires_features_and_allows_absent_but_not_mismatched_actions():
    schema = "matrixgame2_ode_trajectory"
    assert (
        build_row(schema, **example_row(schema) | dict.fromkeys(["mouse_cond", "keyboard_cond", "pil_image"]))[
            "mouse_cond"
        ]
        is None
    )
    with pytest.raises(ValueError, match="clip_feature is required"):
        build_row(schema, **example_row(schema) | {"clip_feature": None})
    with pytest.raises(ValueError, match=r"keyboard_cond is \[F, K\] with F = 9, but mouse_cond has 2"):
        build_row(schema, **example_row(schema) | {"keyboard_cond": ones(9, 4)})


def test_ref2va_row_gets_defaults_and_is_stored_as_float32(tmp_path):
    image_only = (
        REF2VA_ROW | {name: REF2VA_ROW[name][:1] for name in LIST_FIELDS} | {"reference_audio_latent_rows": None}
    )
    row = build_row("ref2va", **image_only | {"reference_video_latent_rows": ones(96, 2).T, "num_frames": 48})
    write_rows(tmp_path / "a.parquet", "ref2va", [row])
    (stored,) = pq.read_table(tmp_path / "a.parquet").to_pylist()
    expected = {"file_name": "r", "media_type": "video", "fps": 24, "duration_sec": 2, "audio_sample_rate": 32000}
    expected |= {"reference_audio_latent_rows_shape": [0, 32], "text_token_tags_bytes": np.float32([0, 1, 1]).tobytes()}
    expected |= {"vae_latent_bytes": b"", "vae_latent_shape": [], "vae_latent_dtype": "float32"}
    assert {name: stored[name] for name in expected} == expected
    assert open_dataset(tmp_path)[0]["reference_audio_latent_rows"].shape == (0, 32)


@pytest.mark.parametrize(
    "change",
    [
        {"text_embedding": ones(3, 4096)},
        {"text_embedding": ones(3, 5120) * 1e300},
        {"text_embedding": np.full((3, 5120), "1")},
        {"text_token_tags": np.array([0, 1, 2])},
        {"text_token_tags": np.array([0, 1])},
        {"vae_latent": ones(24, 1, 2, 2)},
        {"audio_latent": ones(1, 32, 4), "vae_latent": ones(24, 1, 2, 2)},
        {"reference_noise_seed": -1},
        {"reference_noise_seed": True},
        {"reference_noise_seed": None},
        {name: [] for name in LIST_FIELDS},
        {name: REF2VA_ROW[name][2:] for name in LIST_FIELDS},
        {"reference_media_types": ["image", "film", "audio"]},
        {"reference_latent_widths": [4, 4]},
        {"reference_latent_widths": [4, 3, 0]},
        {"reference_latent_heights": [0, 4, 0]},
        {"reference_latent_heights": [2, 4, 2]},
        {"reference_num_latent_frames": [2, 3, 0]},
        {"reference_num_latent_frames": [1, 0, 0]},
        {"reference_num_latent_frames": [True, 3, 0]},
        {"reference_has_audio": [True, True, True], "reference_num_audio_latents": [1, 4, 7]},
        {"reference_has_audio": [False, False, True]},
        {"reference_has_audio": [False, True, False], "reference_num_audio_latents": [0, 12, 0]},
        {"reference_has_audio": [0, 1, 1]},
        {"reference_num_audio_latents": [-1, 6, 7]},
        {"reference_video_latent_rows": ones(13, 96)},
        {"reference_audio_latent_rows": ones(12, 32)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_inconsistent_ref2va_row_is_rejected_with_the_field_name(change):
    with pytest.raises(ValueError, match=f"^{next(iter(change))}"):
        build_row("ref2va", **REF2VA_ROW | change)
