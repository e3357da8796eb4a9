"""Tests that a row's control is found, cut like its clip, stored by content, or else refused."""

import json

import diffusers
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

from fastvideo_core import open_dataset
from fastvideo_core.dataset.cleanup import collect_garbage
from fastvideo_core.errors import RequestError
from fastvideo_core.media.control_parts import compute_control
from tests.core.inputs.inputs import parquet
from tests.support.controls import SIZE, paired_folder, write_lossless, write_table
from tests.support.datasets import NOTHING, build, screened, verdicts_of
from tests.support.extensions import example, installed
from tests.support.folders import write_picture
from tests.support.ltx2 import write_ltx2
from tests.support.media import textured

ROW = {"video": "videos/0.mkv", "caption": "a red disc"}


@pytest.fixture(scope="module")
def ltx2(tmp_path_factory):
    """Return the settings of a tiny LTX-2."""
    return SIZE | {"model_path": write_ltx2(tmp_path_factory.mktemp("ltx2"))}


@pytest.fixture(scope="module")
def latents_of(ltx2):
    """Return a function that encodes uint8 [T, H, W, 3] with diffusers alone."""
    vae = diffusers.AutoencoderKLLTX2Video.from_pretrained(ltx2["model_path"] / "vae")

    @torch.no_grad()
    def encode(frames):
        pixels = torch.tensor(np.array(frames)).permute(3, 0, 1, 2)[None] / 127.5 - 1
        raw = vae.encode(pixels).latent_dist.mode()[0]
        return (raw - vae.latents_mean.view(-1, 1, 1, 1)) / vae.latents_std.view(-1, 1, 1, 1)

    return encode


def stored_control(root, **options):
    build(root / "in", root / "out", **options)
    return open_dataset(root / "out")[0]["control_latent"]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_control_gets_the_range_the_rate_and_the_crop_of_its_clip(tmp_path, ltx2, latents_of):
    control = textured(1, 36, 64, 128)
    write_lossless(tmp_path / "in/clip.mkv", textured(0, 36, 128, 256), fps=32)
    write_lossless(tmp_path / "in/depth.mkv", control, fps=32)
    row = {"media_path": "clip.mkv", "ref_media_path": "depth.mkv", "start": 0.5, "end": 1.1, "crop": "128x128+32+0"}
    write_table(tmp_path / "in", [row | {"caption": "a"}])
    assert_close(stored_control(tmp_path, **ltx2), latents_of(control[16:34:2, :, 16:80]))


def test_picture_is_a_control_of_one_frame(tmp_path, ltx2, latents_of):
    picture = textured(1, 1, 64, 64)
    write_picture(paired_folder(tmp_path / "in", 1) / "face.png", picture[0])
    write_table(tmp_path / "in", [ROW | {"reference_image": "face.png"}])
    assert_close(stored_control(tmp_path, **ltx2), latents_of(picture))


@pytest.mark.parametrize("column", ["control_video", "control_path"])
def test_folder_of_frames_is_a_control(tmp_path, ltx2, latents_of, column):
    control = textured(1, 9, 64, 64)
    for number, frame in enumerate(control):
        write_picture(tmp_path / f"in/depth/0/{number}.png", frame)
    write_table(paired_folder(tmp_path / "in", 1), [ROW | {column: "depth/0"}])
    assert_close(stored_control(tmp_path, **ltx2), latents_of(control))


def test_control_may_be_embedded_in_the_table(tmp_path, ltx2, latents_of):
    source = paired_folder(tmp_path / "source", 1)
    files = {"video": "videos/0.mkv", "reference_video": "references/0.mkv"}
    cells = {column: {"bytes": (source / name).read_bytes(), "path": "0.mkv"} for column, name in files.items()}
    (tmp_path / "in").mkdir()
    (tmp_path / "in/table.parquet").write_bytes(parquet([ROW | cells]))
    assert_close(stored_control(tmp_path, **ltx2), latents_of(textured(100, 9, 64, 64)))


def test_downscaled_control_is_read_at_its_own_size(tmp_path, ltx2, latents_of):
    control = textured(1, 9, 64, 64)
    write_lossless(paired_folder(tmp_path / "in", 1, side=128) / "references/0.mkv", control)
    options = ltx2 | {"max_height": 128, "max_width": 128, "control_downscale": 2}
    assert_close(stored_control(tmp_path, **options), latents_of(control))


def test_buckets_leave_room_for_a_downscaled_control(tmp_path, ltx2):
    options = ltx2 | {"max_height": 256, "max_width": 256, "aspect_buckets": "16:9,3:4", "control_downscale": 2}
    framing = screened(paired_folder(tmp_path / "in", 1), tmp_path / "out", **options).recipe.framing
    assert framing.sizes == [(192, 320), (320, 192)]


def test_edges_outline_a_square():
    frames = torch.zeros(2, 3, 16, 16, dtype=torch.uint8)
    frames[1, :, 4:12, 4:12] = 200
    edges = compute_control("edges", frames)
    border = torch.zeros(16, 16, dtype=torch.bool)
    border[3:13, 3:13] = True
    border[5:11, 5:11] = False
    assert not edges[0].any()
    assert not edges[1, :, ~border].any()
    assert (edges[1, :, 5:11, 3:5].amax(2) == 255).all()


def test_edges_are_computed_from_the_clips_window(tmp_path, ltx2, latents_of):
    write_table(paired_folder(tmp_path / "in", 1), [ROW])
    edges = compute_control("edges", torch.tensor(textured(0, 9, 64, 64)).permute(0, 3, 1, 2))
    assert_close(
        stored_control(tmp_path, **ltx2, compute_control="edges"), latents_of(edges.permute(0, 2, 3, 1).numpy())
    )


@pytest.fixture
def depth_part(tmp_path):
    """Install the guide's example, with a tiny Depth Anything in place of the Hub's."""
    backbone = transformers.Dinov2Config(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=1, out_indices=[1], reshape_hidden_states=False
    )
    sizes = {"reassemble_hidden_size": 8, "neck_hidden_sizes": [8], "fusion_hidden_size": 8, "head_hidden_size": 8}
    config = transformers.DepthAnythingConfig(
        backbone_config=backbone, reassemble_factors=[1], initializer_range=0.3, **sizes
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.DepthAnythingForDepthEstimation(config)
    model.save_pretrained(tmp_path / "depth")
    code, entry_points = example("A control")
    code = code.replace("depth-anything/Depth-Anything-V2-Small-hf", str(tmp_path / "depth"))
    with installed(tmp_path / "site", code, entry_points):
        yield


@torch.no_grad()
def test_users_part_supplies_depth(tmp_path, ltx2, latents_of, depth_part):
    write_table(paired_folder(tmp_path / "in", 1), [ROW])
    depth = compute_control("depth", torch.tensor(textured(0, 9, 64, 64)).permute(0, 3, 1, 2))
    assert (depth.shape, depth.min(), depth.max()) == ((9, 3, 56, 56), 0, 255)  # whole patches of 14 pixels
    stretched = F.interpolate(depth, (64, 64), mode="bilinear", antialias=True, align_corners=True)
    expected = latents_of(stretched.permute(0, 2, 3, 1).numpy())
    assert_close(stored_control(tmp_path, **ltx2, compute_control="depth"), expected)


def test_new_version_of_a_users_part_encodes_only_the_controls(tmp_path, ltx2, depth_part, monkeypatch):
    folder = write_table(paired_folder(tmp_path / "in", 1), [ROW])
    build(folder, tmp_path / "out", **ltx2, compute_control="depth")
    monkeypatch.setattr("my_controls.DEPTH.version", 2)
    monkeypatch.setattr("fastvideo_core.preprocess.parts.builtin.LATENT.compute", None)
    assert build(folder, tmp_path / "out", **ltx2, compute_control="depth")["encoded"] == NOTHING | {"vae": 1}


def test_controls_are_not_reported_as_unused_files(tmp_path, ltx2):
    assert screened(paired_folder(tmp_path / "in", 2), tmp_path / "out", **ltx2).screened.warnings == []


def test_renamed_control_changes_nothing(tmp_path, ltx2):
    folder = paired_folder(tmp_path / "in", 1)
    build(folder, tmp_path / "out", **ltx2)
    (folder / "references/0.mkv").rename(folder / "depth.mkv")
    summary = build(write_table(folder, [ROW | {"reference_video": "depth.mkv"}]), tmp_path / "out", **ltx2)
    assert (summary["reused"], summary["written"], summary["encoded"]) == (1, 0, NOTHING)


def test_edited_control_is_encoded_again_alone(tmp_path, ltx2, latents_of, monkeypatch):
    folder = paired_folder(tmp_path / "in", 2)
    build(folder, tmp_path / "out", **ltx2)
    edited = textured(7, 9, 64, 64)
    write_lossless(folder / "references/0.mkv", edited)
    monkeypatch.setattr("fastvideo_core.preprocess.parts.builtin.LATENT.compute", None)  # the clip's must be reused
    assert build(folder, tmp_path / "out", **ltx2)["encoded"] == NOTHING | {"vae": 1}
    rows = {row["file_name"]: row for row in open_dataset(tmp_path / "out")}
    assert_close(rows["videos/0.mkv"]["control_latent"], latents_of(edited))


def test_clip_with_another_control_is_no_duplicate(tmp_path, ltx2):
    rows = [ROW | {"reference_video": f"references/{number}.mkv"} for number in (0, 1, 1)]
    result = screened(write_table(paired_folder(tmp_path / "in", 2), rows), tmp_path / "out", **ltx2).screened
    assert len(result.samples) == 2
    assert [verdict.reason for verdict in result.left_out] == ["duplicate"]


@pytest.mark.parametrize(
    ("name", "frames", "detail"),
    [
        ("wide.mkv", textured(1, 9, 64, 128), "It is 64x64, and its control is 128x64"),
        ("short.mkv", textured(1, 4, 64, 64), "and its control has 4 in"),
        ("gone.mkv", None, "is not there"),
        ("dataset.json", None, "Its control cannot be read"),
        ("", None, "It has no control"),
    ],
)
def test_pair_that_does_not_match_has_a_verdict(tmp_path, ltx2, name, frames, detail):
    folder = paired_folder(tmp_path / "in", 2)
    if frames is not None:
        write_lossless(folder / name, frames)
    rows = json.loads((folder / "dataset.json").read_text())
    rows[0]["reference_video"] = name
    verdicts = verdicts_of(write_table(folder, rows), tmp_path / "out", **ltx2)
    assert [verdicts[row["video"]]["reason"] for row in rows] == ["bad_control", "ok"]
    assert detail in verdicts["videos/0.mkv"]["detail"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_path": "tiny"}, "cannot follow a control.* --ignore-columns reference_video"),
        ({"model_path": "tiny", "compute_control": "edges"}, "--compute-control is given, but this model cannot"),
        ({"compute_control": "edge"}, "There is no control 'edge'"),
        ({"ignore_columns": "reference_video", "control_downscale": 2, "max_height": 128, "max_width": 128}, "none"),
        ({"control_downscale": 2, "max_height": 160}, "with a control at 1/2 of the size, needs a multiple of 64"),
        ({"preprocess_task": "text_only", "compute_control": "edges"}, "Remove compute_control"),
    ],
)
def test_control_that_cannot_take_effect_is_refused(tmp_path, ltx2, options, message):
    with pytest.raises(RequestError, match=message):
        screened(paired_folder(tmp_path / "in", 1), tmp_path / "out", **ltx2 | options)


@pytest.mark.parametrize("ignored", ["reference_video", "all"])
def test_other_model_can_read_the_table_without_its_controls(tmp_path, ignored):
    recipe = screened(paired_folder(tmp_path / "in", 1), tmp_path / "out", ignore_columns=ignored).recipe
    assert list(recipe.versions) == ["text", "latent"]


@pytest.mark.parametrize(("column", "cell"), [("control_video", "depth"), ("mask_path", "masks/0")])
def test_column_whose_files_are_not_read_gets_a_notice(tmp_path, ltx2, column, cell):
    write_table(paired_folder(tmp_path, 1), [ROW | {column: cell}])
    warnings = screened(tmp_path, "/nowhere", **ltx2).screened.warnings
    assert any(f"the column '{column}' is not used" in warning for warning in warnings)


def test_missing_control_does_not_cost_a_range_its_stored_latents(tmp_path, ltx2):
    for number, name in enumerate(("a", "b", "depth-a", "depth-b")):
        write_lossless(tmp_path / f"in/{name}.mkv", textured(number, 36, 64, 64), fps=32)
    rows = [{"video": f"{name}.mkv", "reference_video": f"depth-{name}.mkv", "caption": name} for name in "ab"]
    write_table(tmp_path / "in", [row | {"start": 0.5, "end": 1.1} for row in rows])
    arguments = tmp_path / "in", tmp_path / "out"
    build(*arguments, **ltx2)
    moved = (tmp_path / "in/depth-a.mkv").rename(tmp_path / "moved.mkv")
    assert build(*arguments, **ltx2)["rows"] == 1
    collect_garbage(str(tmp_path / "out"))
    moved.rename(tmp_path / "in/depth-a.mkv")
    assert build(*arguments, **ltx2).items() >= {"rows": 2, "encoded": NOTHING}.items()
