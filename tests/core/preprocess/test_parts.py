"""The seam of parts: what each of ours promises, and a user's own, from the manual."""

import pickle
import shutil

import numpy as np
import pytest
import torch

from fastvideo_core import collate, open_dataset
from fastvideo_core.dataset.verify import verify_dataset
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.preprocess.parts.recipe import PARTS
from tests.support import reference
from tests.support.datasets import NOTHING, build, forecast_of, plan_of, raw_rows, rerun
from tests.support.extensions import example, installed
from tests.support.media import sidecar_folder
from tests.support.published import write_published

CODE, POINTS = example("A part")
EXTRA = {"extra_parts": "brightness"}


@pytest.fixture
def clips(tmp_path):
    return sidecar_folder(tmp_path / "in", 2)


def changed(**replacements):
    code = CODE
    for name, value in replacements.items():
        line = next(line for line in code.splitlines() if line.strip().startswith(name))
        code = code.replace(line, line[: line.index(name)] + (value if name == "return" else f"{name} = {value}"))
    return code


def test_each_of_our_parts_is_stored_with_its_key_and_about_its_size(clips, tmp_path):
    (tmp_path / "v.json").write_text('{"data": [{"caption": "a clip", "video_path": "in/0.mp4"}]}')
    rollouts = {"model_path": "tiny-i2v", "preprocess_task": "ode_trajectory", "num_inference_steps": 4}
    ends = {"model_path": write_published(tmp_path / "model", "2.1-flf2v"), "preprocess_task": "flf2v"}
    seen = set()
    for name, options in {"a": rollouts | {"validation_dataset_file": tmp_path / "v.json"}, "b": ends}.items():
        build(clips, tmp_path / name, **options)
        jobs = plan_of(clips, tmp_path / "elsewhere", **options).jobs
        for job, folder in zip(jobs, ("combined_parquet_dataset", "validation_parquet_dataset"), strict=False):
            sample = job.samples[-1]
            row = raw_rows(tmp_path / name, folder)[-1]
            assert len(set(job.recipe.keys(sample).values())) == len(job.recipe.parts)
            for part in job.recipe.parts:
                (tensor,) = (row[column] for column in part.columns if column in row)
                expected = pytest.approx(tensor.numel(), rel=0.7 * (part.name == "text"))
                assert part.elements(job.recipe, sample) == expected
                seen.add(part)
    assert seen == set(PARTS.builtin)


def test_the_manuals_part_is_a_column_that_is_computed_once_for_each_content(clips, tmp_path):
    output = tmp_path / "out"
    build(clips, output)
    with installed(tmp_path / "site", CODE, POINTS):
        assert forecast_of(clips, output, **EXTRA)["to_encode"] == NOTHING | {"brightness": 2}
        assert build(clips, output, **EXTRA)["encoded"] == NOTHING | {"brightness": 2}
        (clips / "0.txt").write_text("another caption")
        for suffix in (".mp4", ".txt"):
            shutil.move(clips / f"1{suffix}", clips / f"renamed{suffix}")
        assert rerun(output)["encoded"] == NOTHING | {"text": 1, "brightness": 0}
    rows = open_dataset(output, "t2v")[:]  # reading needs no package
    for row, raw in zip(rows, raw_rows(output), strict=True):
        frames = reference.frames(clips / row["file_name"], 9).numpy()
        np.testing.assert_allclose(row["brightness"], frames.mean(axis=(1, 2, 3)) / 255, atol=1e-5)
        assert torch.equal(row["brightness"], raw["brightness"])
    assert collate(rows)["brightness"].shape == (2, 9)
    assert verify_dataset(str(output)).passed

    with installed(tmp_path / "later", changed(version=2), POINTS):
        assert rerun(output)["encoded"] == NOTHING | {"brightness": 2}
    assert build(clips, output)["encoded"] == NOTHING
    assert "brightness" not in open_dataset(output)[0]


def test_a_part_made_of_another_follows_it_and_cannot_change_it(clips, tmp_path):
    code = changed(needs='("latent",)', **{"return": 'return [sample["latent"].mul_(2).sum() for sample in batch]'})
    with installed(tmp_path / "site", code, POINTS):
        build(clips, tmp_path / "out", **EXTRA)
        summary = build(clips, tmp_path / "out", normalize_latents=True, force=True, **EXTRA)
    assert summary["encoded"] == NOTHING | {"vae": 2, "brightness": 2}
    for row in open_dataset(tmp_path / "out"):
        torch.testing.assert_close(row["brightness"], 2 * row["vae_latent"].sum())


def test_a_sample_for_which_a_part_raises_fails_alone(clips, tmp_path, monkeypatch):
    monkeypatch.setattr("fastvideo_core.executor.RETRY_DELAYS", [0])
    ones = 'return [sample["frames"][0, 0, 0] * (1 // ("1" not in sample["caption"])) for sample in batch]'
    with (
        installed(tmp_path / "site", changed(needs='("frames", "caption")', **{"return": ones}), POINTS),
        pytest.raises(WorkError, match=r"1 samples failed \(1.mp4: It failed even when run alone: ZeroDivisionError"),
    ):
        build(clips, tmp_path / "out", judged=True, retries=1, **EXTRA)
    assert open_dataset(tmp_path / "out").column("file_name") == ["0.mp4"]


def test_a_worker_with_another_version_of_a_part_refuses(clips, tmp_path):
    with installed(tmp_path / "driver", CODE, POINTS):
        sent = pickle.dumps(plan_of(clips, tmp_path / "out", **EXTRA).jobs[0])
    with installed(tmp_path / "node", changed(version=2), POINTS), pytest.raises(RequestError, match="has version 2"):
        pickle.loads(sent).recipe.row_bytes(pickle.loads(sent).samples[0])
    with pytest.raises(RequestError, match=r"no part 'brightness'.* install its package on every machine"):
        _ = pickle.loads(sent).file_bytes


@pytest.mark.parametrize(
    ("code", "options", "message"),
    [
        (CODE, {"extra_parts": "brightnes"}, "Did you mean 'brightness'"),
        (CODE, {"extra_parts": "clip"}, "--preprocess-task decides"),
        (CODE, {"preprocess_task": "text_only"}, "needs frames, and text_only rows have none"),
        (changed(name='"other"'), {}, "its entry point's name"),
        (changed(needs='"frames"'), {}, "a tuple of some of these: caption, first_frame, frames, text, latent"),
        (changed(needs='("frames", "text")'), {}, "both frames and other parts"),
        (changed(**{"return": "return []"}), {}, "one tensor for each sample"),
        (CODE.replace("= Brightness()", "= Brightness"), {}, "not an instance of fastvideo_core.Part"),
        ("import absent", {}, r"cannot be imported from my_parts:BRIGHTNESS \(No module named 'absent'"),
    ],
    ids=range(9),
)
def test_a_mistake_in_a_part_is_named(clips, tmp_path, code, options, message):
    with installed(tmp_path / "site", code, POINTS), pytest.raises(RequestError, match=message):
        build(clips, tmp_path / "out", **EXTRA | options)


def test_a_broken_part_harms_no_run_that_does_not_ask_for_it(clips, tmp_path):
    with installed(tmp_path / "site", "import absent", POINTS):
        assert build(clips, tmp_path / "out")["rows"] == 2
        assert build(clips, tmp_path / "out")["reused"] == 2


@pytest.mark.parametrize(("name", "message"), [("caption", "is taken in t2v rows"), ("text", "Rename the entry point")])
def test_a_part_cannot_take_the_name_of_a_column_or_of_one_of_ours(clips, tmp_path, name, message):
    points = {"fvflow.parts": {name: "my_parts:BRIGHTNESS"}}
    with installed(tmp_path / "site", changed(name=repr(name)), points), pytest.raises(RequestError, match=message):
        build(clips, tmp_path / "out", extra_parts=name)
