"""Tests that a mask is found, cut like its clip, stored as weights, and never taken for a photo."""

import numpy as np
import pytest
import torch

from fastvideo_core import open_dataset
from fastvideo_core.dataset.cleanup import collect_garbage
from fastvideo_core.errors import RequestError
from tests.support.datasets import NOTHING, build, raw_rows, screened, verdicts_of
from tests.support.folders import left_half, write_photo, write_picture
from tests.support.footage import curate
from tests.support.media import textured, write_sample, write_video


def stored_mask(root, **options):
    build(root / "data", root / "out", mask_path=root / "masks", **options)
    return open_dataset(root / "out")[-1]["loss_mask"]


def white_in(count, frames):
    """Return a mask video that is white in the listed frames."""
    video = np.zeros((count, 32, 32, 3), np.uint8)
    video[frames] = 255
    return video


def test_picture_masks_the_centre_of_a_video(tmp_path):
    write_sample(tmp_path / "data", "a.mp4", "a", height=48, width=32)
    write_picture(tmp_path / "masks/a.png", left_half(32, 48).T)  # white in the rows above 24; rows 8 to 40 are kept
    assert stored_mask(tmp_path).tolist() == [[[1] * 4, [1] * 4, [0] * 4, [0] * 4]]


def test_picture_masks_the_top_of_a_photo(tmp_path):
    write_photo(tmp_path / "data", "a.jpg", "a", height=96, width=64)
    write_picture(tmp_path / "masks/a.png", left_half(32, 48).T)  # half the size; rows 0 to 32 are kept
    assert stored_mask(tmp_path, mask_min_value=0.25).tolist() == [[[1] * 4, [1] * 4, [1] * 4, [0.25] * 4]]


def test_mask_gets_the_crop_of_its_row(tmp_path):
    write_sample(tmp_path / "data", "a.mp4", "a", height=64, width=128).with_suffix(".txt").unlink()
    (tmp_path / "data/metadata.csv").write_text("file_name,caption,crop\na.mp4,a,64:64:16:0")
    write_picture(tmp_path / "masks/a.png", left_half(32, 64))  # the clip is white up to x = 64, 3/4 of the crop
    assert stored_mask(tmp_path)[0].tolist() == [[1, 1, 1, 0]] * 4


@pytest.mark.parametrize("form", ["same rate", "other rate", "half the frames", "folder of frames"])
def test_moving_mask_gets_the_window_of_its_clip(tmp_path, form):
    """At 16 fps, the second window has the frames 18, 20, ... 34 of a clip of 32 fps."""
    write_video(tmp_path / "data/a.mp4", white_in(36, [0]), fps=32)
    (tmp_path / "data/a.txt").write_text("a")
    video = white_in(36, [0, 18, 20, 28, 30, 32])
    if form == "folder of frames":
        for number, frame in enumerate(video):
            write_picture(tmp_path / f"masks/a/{number}.png", frame)
    elif form == "half the frames":
        write_video(tmp_path / "masks/a.mkv", video[::2], fps=16)
    else:
        write_video(tmp_path / "masks/a.mp4", video, fps=32 if form == "same rate" else 25)
    weights = stored_mask(tmp_path, clips_per_video=2)
    torch.testing.assert_close(weights.mean((1, 2)), torch.tensor([1, 0.25, 0.75]), atol=0.02, rtol=0)


@pytest.mark.parametrize("form", ["same duration", "other duration", "folder of frames"])
def test_mask_follows_a_clip_of_variable_rate_frame_by_frame(tmp_path, form):
    """At 16 fps, the clip shows its frames 0, 3, 6, 8, 8, 8, 9, 10 and 11."""
    times = [number / 50 for number in (*range(9), 18, 21, 24, 30)]
    write_video(tmp_path / "data/a.mp4", white_in(12, [0]), fps=50, times=times, options={"bf": "0"})
    (tmp_path / "data/a.txt").write_text("a")
    video = white_in(12, [0, 3, 9, 10])
    if form == "folder of frames":
        for number, frame in enumerate(video):
            write_picture(tmp_path / f"masks/a/{number}.png", frame)
    else:
        write_video(tmp_path / "masks/a.mp4", video, fps=20 if form == "same duration" else 30)
    torch.testing.assert_close(stored_mask(tmp_path).mean((1, 2)), torch.tensor([1, 0.25, 0.5]), atol=0.02, rtol=0)


def test_first_frame_rows_take_masks_and_skip_the_length_of_one_frame(tmp_path):
    write_sample(tmp_path / "data", "a.mp4", "a")
    write_video(tmp_path / "masks/a.mp4", white_in(9, [0, 1]))
    options = {"model_path": "tiny-i2v", "preprocess_task": "i2v", "frame_buckets": [1, 5], "all_frame_buckets": True}
    stored_mask(tmp_path, **options)
    assert [row["loss_mask"].shape for row in open_dataset(tmp_path / "out")] == [(3, 4, 4), (2, 4, 4)]


@pytest.fixture
def photos(tmp_path):
    for name in "ab":
        write_photo(tmp_path / "data", f"{name}.png", name)
    write_picture(tmp_path / "data/masks/a.png", left_half())
    return tmp_path / "data"


def test_masks_are_known_by_content_and_never_cause_encoding(photos, tmp_path):
    def update(**options):
        return build(photos, tmp_path / "out", samples_per_file=1, **options)

    update()
    assert update(mask_path=photos / "masks").items() >= {"written": 1, "encoded": NOTHING}.items()
    masks = (photos / "masks").rename(tmp_path / "elsewhere")
    assert update(mask_path=masks)["written"] == 0
    write_picture(masks / "a.png", 255 - left_half())
    assert update(mask_path=masks).items() >= {"written": 1, "encoded": NOTHING}.items()
    first, second = open_dataset(tmp_path / "out")
    assert first["loss_mask"][0].round().tolist() == [[0, 0, 1, 1]] * 4
    assert second.get("loss_mask") is None
    assert update()["encoded"] == NOTHING
    assert all("loss_mask" not in row for row in raw_rows(tmp_path / "out"))


@pytest.mark.parametrize("is_given", [True, False])
def test_masks_are_not_photos_even_with_a_default_caption(photos, is_given):
    options = {"mask_path": photos / "masks"} if is_given else {}
    result = screened(photos, "/nowhere", default_caption="any", **options).screened
    assert [sample.file_name for sample in result.samples] == ["a.png", "b.png"]
    (warning,) = result.warnings
    assert ("(1: b.png) are trained on in full" if is_given else "as --mask-path") in warning


@pytest.mark.parametrize(
    "names",
    [["masks/b/0.png", "masks/b/1.png"], ["masks/b_mask.png"], ["b-masklabel.png"], ["masks/of_a_deleted_clip.png"]],
    ids=lambda names: names[0],
)
def test_masks_under_other_usual_names_are_not_photos(photos, names):
    for name in names:
        write_picture(photos / name, 255 - left_half())
    samples = screened(photos, "/nowhere", default_caption="any").screened.samples
    assert [sample.file_name for sample in samples] == ["a.png", "b.png"]


def test_photos_of_masks_are_photos(tmp_path):
    names = ["a.png", "carnival masks/c.png", "carnival masks/d.png", "gas_mask.png"]
    for name in names:
        write_photo(tmp_path, name, None)
    samples = screened(tmp_path, "/nowhere", default_caption="any").screened.samples
    assert [sample.file_name for sample in samples] == names


def test_curation_does_not_list_masks_as_photos(photos, tmp_path):
    assert curate(photos, tmp_path / "curated").videos == 2


@pytest.mark.parametrize("name", ["face_masks/001.mp4", "masks/001.mp4", "hats/001_mask.mp4"])
def test_footage_that_is_named_like_a_mask_is_footage(tmp_path, name):
    write_video(tmp_path / "hats/001.mp4", textured(0))
    fading_in = textured(1)
    fading_in[:3] = 0
    write_video(tmp_path / name, fading_in)
    samples = screened(tmp_path, "/nowhere", default_caption="any").screened.samples
    assert {sample.file_name for sample in samples} == {"hats/001.mp4", name}


def test_curation_lists_footage_that_is_named_like_a_mask(tmp_path):
    write_video(tmp_path / "in/hats/001.mp4", textured(0))
    write_video(tmp_path / "in/face_masks/001.mp4", textured(1))
    assert curate(tmp_path / "in", tmp_path / "curated").videos == 2


def test_grey_photo_that_is_named_like_a_mask_is_a_photo(photos):
    write_picture(photos / "masks/b.png", np.random.default_rng(0).integers(90, 160, (64, 64)))
    samples = screened(photos, "/nowhere", default_caption="any").screened.samples
    assert "masks/b.png" in [sample.file_name for sample in samples]


def test_masks_of_every_usual_look_are_left_out(tmp_path):
    disc = np.hypot(*np.ogrid[-32:32, -32:32])
    write_video(tmp_path / "face_masks/a.mp4", textured(0))
    write_picture(tmp_path / "face_masks/a-masklabel.png", left_half())
    write_picture(tmp_path / "soft_mask/a.jpg", np.clip(400 - 16 * disc, 0, 255))
    write_picture(tmp_path / "red_mask/a.png", (disc < 20)[..., None] * [255, 0, 0])
    write_video(tmp_path / "video_masks/a.mp4", white_in(9, [0, 4]))
    result = screened(tmp_path, "/nowhere", default_caption="any").screened
    assert [sample.file_name for sample in result.samples] == ["face_masks/a.mp4"]
    assert "masks of the clips (4: " in " ".join(result.warnings)


def test_masks_that_curation_left_out_serve_in_preprocessing(photos, tmp_path):
    write_video(photos / "c.mp4", textured(0, 48, 64, 64))
    (photos / "c.txt").write_text("c")
    write_picture(photos / "masks/c.png", left_half())
    warnings = " ".join(curate(photos, tmp_path / "curated").warnings)
    assert "`fvflow preprocess` as --mask-path" in warnings
    samples = screened(tmp_path / "curated", "/nowhere", mask_path=photos / "masks").screened.samples
    assert {sample.caption for sample in samples if sample.mask} == {"a", "c"}


def test_regularisation_does_not_take_the_subjects_masks(photos):
    write_photo(photos / "dogs", "a.png", "a dog")
    options = {"mask_path": photos / "masks", "folders": [{"path": "dogs", "is_reg": True}]}
    samples = screened(photos, "/nowhere", **options).screened.samples
    assert [sample.file_name for sample in samples if sample.mask] == ["a.png"]


@pytest.mark.parametrize(
    ("write", "detail"),
    [
        (lambda masks: write_picture(masks / "c.png", left_half(32, 64)), "its mask is 64x32"),
        (lambda masks: write_video(masks / "c.mp4", white_in(4, [0])), "its mask has 4 in 0.25 s"),
        (lambda masks: (masks / "c.png").touch(), "Its mask cannot be read. The file has 0 bytes"),
        (lambda masks: [write_picture(masks / name, left_half()) for name in ("c.png", "c.jpg")], "several masks"),
    ],
)
def test_clip_with_a_wrong_mask_is_rejected(photos, write, detail):
    write_sample(photos, "c.mp4", "c")
    write(photos / "masks")
    verdict = verdicts_of(photos, "/nowhere", mask_path=photos / "masks")["c.mp4"]
    assert verdict["reason"] == "bad_mask"
    assert detail in verdict["detail"]


def test_clip_with_a_black_mask_is_rejected_until_the_mask_is_painted(photos, tmp_path):
    arguments = photos, tmp_path / "out"
    write_picture(photos / "masks/b.png", np.ones((64, 64)))
    summary = build(*arguments, mask_path=photos / "masks")
    assert summary["rejections"] == {"bad_mask": 1}
    assert summary["encoded"]["vae"] == 1
    assert "is black" in verdicts_of(*arguments, mask_path=photos / "masks")["b.png"]["detail"]
    write_picture(photos / "masks/b.png", left_half())
    assert build(*arguments, mask_path=photos / "masks")["rows"] == 2


@pytest.mark.parametrize("wrong", [np.ones((64, 64)), left_half(32, 64)], ids=["black", "other shape"])
def test_wrong_mask_does_not_cost_a_clip_its_stored_latents(photos, tmp_path, wrong):
    arguments = photos, tmp_path / "out"
    build(*arguments)
    write_picture(photos / "masks/b.png", wrong)
    assert build(*arguments, mask_path=photos / "masks")["rows"] == 1
    collect_garbage(str(tmp_path / "out"))
    write_picture(photos / "masks/b.png", left_half())
    assert build(*arguments, mask_path=photos / "masks").items() >= {"rows": 2, "encoded": NOTHING}.items()


@pytest.mark.parametrize(
    ("folder", "message"), [("gone", "does not exist"), ("data", "holds the clips"), ("other", "such as b.png")]
)
def test_wrong_mask_path_is_refused(photos, tmp_path, folder, message):
    write_picture(tmp_path / "other/a_mask.png", left_half())
    with pytest.raises(RequestError, match=message):
        screened(photos, "/nowhere", mask_path=tmp_path / folder)


def test_unreadable_mask_does_not_cost_a_range_its_stored_latents(tmp_path):
    write_sample(tmp_path / "data", "a.mp4", "a", count=24).with_suffix(".txt").unlink()
    write_sample(tmp_path / "data", "b.mp4", "b").with_suffix(".txt").unlink()
    (tmp_path / "data/metadata.csv").write_text("file_name,caption,start,end\na.mp4,a,0.5,1.25\nb.mp4,b,,")
    arguments = tmp_path / "data", tmp_path / "out"
    build(*arguments)
    write_picture(tmp_path / "masks/a.png", left_half()).write_bytes(b"not a picture")
    assert build(*arguments, mask_path=tmp_path / "masks")["rows"] == 1
    collect_garbage(str(tmp_path / "out"))
    assert build(*arguments).items() >= {"rows": 2, "encoded": NOTHING}.items()
