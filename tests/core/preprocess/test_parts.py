"""Tests parts, the components that each compute one tensor of a row: the built-in ones and user plugins."""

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
from tests.support.ltx2 import write_ltx2
from tests.support.media import sidecar_folder
from tests.support.published import write_published
from tests.support.sound import write_clip

EXAMPLE_CODE, ENTRY_POINTS = example("A part")
WITH_BRIGHTNESS = {"extra_parts": "brightness"}


@pytest.fixture
def clips(tmp_path):
    return sidecar_folder(tmp_path / "in", 2)


def example_with(**replacements):
    """Return the manual's example part, with the given attributes or its `return` line replaced."""
    code = EXAMPLE_CODE
    for name, value in replacements.items():
        line = next(line for line in code.splitlines() if line.strip().startswith(name))
        code = code.replace(line, line[: line.index(name)] + (value if name == "return" else f"{name} = {value}"))
    return code


def test_each_builtin_part_has_a_distinct_key_and_predicts_its_stored_size(clips, tmp_path):
    (tmp_path / "v.json").write_text('{"data": [{"caption": "a clip", "video_path": "in/0.mp4"}]}')
    rollouts = {"model_path": "tiny-i2v", "preprocess_task": "ode_trajectory", "num_inference_steps": 4}
    first_and_last_frame = {"model_path": write_published(tmp_path / "model", "2.1-flf2v"), "preprocess_task": "flf2v"}
    for name in ("0.mp4", "1.mp4"):
        write_clip(tmp_path / "with sound" / name, 1.5, caption="a red disc")
    ltx2 = {"model_path": write_ltx2(tmp_path / "ltx2"), "preprocess_task": "flf2v", "compute_control": "edges"}
    seen = set()
    for name, options in {
        "a": rollouts | {"validation_dataset_file": tmp_path / "v.json"},
        "b": first_and_last_frame,
        "c": {"mask_path": sidecar_folder(tmp_path / "masks", 2)},
        "d": ltx2 | {"max_height": 64, "max_width": 64},
    }.items():
        source = tmp_path / "with sound" if name == "d" else clips
        build(source, tmp_path / name, **options)
        jobs = plan_of(source, tmp_path / "elsewhere", **options).jobs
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


def test_example_part_from_the_manual_is_added_reused_upgraded_and_removed(clips, tmp_path):
    output = tmp_path / "out"
    build(clips, output)

    # Adding the part computes only its column. A new caption or file name does not recompute it.
    with installed(tmp_path / "site", EXAMPLE_CODE, ENTRY_POINTS):
        assert forecast_of(clips, output, **WITH_BRIGHTNESS)["to_encode"] == NOTHING | {"brightness": 2}
        assert build(clips, output, **WITH_BRIGHTNESS)["encoded"] == NOTHING | {"brightness": 2}
        (clips / "0.txt").write_text("another caption")
        for suffix in (".mp4", ".txt"):
            shutil.move(clips / f"1{suffix}", clips / f"renamed{suffix}")
        assert rerun(output)["encoded"] == NOTHING | {"text": 1, "brightness": 0}

    # The column holds each frame's mean brightness.
    rows = open_dataset(output, "t2v")[:]  # reading needs no package
    for row, raw in zip(rows, raw_rows(output), strict=True):
        frames = reference.frames(clips / row["file_name"], 9).numpy()
        np.testing.assert_allclose(row["brightness"], frames.mean(axis=(1, 2, 3)) / 255, atol=1e-5)
        assert torch.equal(row["brightness"], raw["brightness"])
    assert collate(rows)["brightness"].shape == (2, 9)
    assert verify_dataset(str(output)).passed

    # A new version of the part recomputes its column.
    with installed(tmp_path / "later", example_with(version=2), ENTRY_POINTS):
        assert rerun(output)["encoded"] == NOTHING | {"brightness": 2}

    # A build without the part removes its column.
    assert build(clips, output)["encoded"] == NOTHING
    assert "brightness" not in open_dataset(output)[0]


def test_dependent_part_is_recomputed_with_its_input_and_cannot_modify_it(clips, tmp_path):
    code = example_with(
        needs='("latent",)', **{"return": 'return [sample["latent"].mul_(2).sum() for sample in batch]'}
    )
    with installed(tmp_path / "site", code, ENTRY_POINTS):
        build(clips, tmp_path / "out", **WITH_BRIGHTNESS)
        summary = build(clips, tmp_path / "out", normalize_latents=True, force=True, **WITH_BRIGHTNESS)
    assert summary["encoded"] == NOTHING | {"vae": 2, "brightness": 2}
    for row in open_dataset(tmp_path / "out"):
        torch.testing.assert_close(row["brightness"], 2 * row["vae_latent"].sum())


def test_exception_in_a_part_fails_only_that_sample(clips, tmp_path, monkeypatch):
    monkeypatch.setattr("fastvideo_core.executor.RETRY_DELAYS", [0])
    failing_return = 'return [sample["frames"][0, 0, 0] * (1 // ("1" not in sample["caption"])) for sample in batch]'
    with (
        installed(
            tmp_path / "site", example_with(needs='("frames", "caption")', **{"return": failing_return}), ENTRY_POINTS
        ),
        pytest.raises(WorkError, match=r"1 sample failed \(1.mp4: It failed even when run alone: ZeroDivisionError"),
    ):
        build(clips, tmp_path / "out", judged=True, retries=1, **WITH_BRIGHTNESS)
    assert open_dataset(tmp_path / "out").column("file_name") == ["0.mp4"]


def test_worker_rejects_a_job_when_its_part_is_missing_or_has_another_version(clips, tmp_path):
    with installed(tmp_path / "driver", EXAMPLE_CODE, ENTRY_POINTS):
        sent = pickle.dumps(plan_of(clips, tmp_path / "out", **WITH_BRIGHTNESS).jobs[0])
    with (
        installed(tmp_path / "node", example_with(version=2), ENTRY_POINTS),
        pytest.raises(RequestError, match="has version 2"),
    ):
        pickle.loads(sent).recipe.row_bytes(pickle.loads(sent).samples[0])
    with pytest.raises(RequestError, match=r"no part 'brightness'.* install its package on every machine"):
        _ = pickle.loads(sent).file_bytes


@pytest.mark.parametrize(
    ("code", "options", "message"),
    [
        (EXAMPLE_CODE, {"extra_parts": "brightnes"}, "Did you mean 'brightness'"),
        (EXAMPLE_CODE, {"extra_parts": "clip"}, "--preprocess-task decides"),
        (EXAMPLE_CODE, {"preprocess_task": "text_only"}, "needs frames, and text_only rows have none"),
        (example_with(name='"other"'), {}, "its entry point's name"),
        (example_with(needs='"frames"'), {}, "a tuple of some of these: caption, first_frame, frames, text, latent"),
        (example_with(needs='("frames", "text")'), {}, "both frames and other parts"),
        (example_with(**{"return": "return []"}), {}, "one tensor for each sample"),
        (EXAMPLE_CODE.replace("= Brightness()", "= Brightness"), {}, "not an instance of fastvideo_core.Part"),
        ("import absent", {}, r"cannot be imported from my_parts:BRIGHTNESS \(No module named 'absent'"),
    ],
    ids=range(9),
)
def test_invalid_part_is_rejected_with_the_cause(clips, tmp_path, code, options, message):
    with installed(tmp_path / "site", code, ENTRY_POINTS), pytest.raises(RequestError, match=message):
        build(clips, tmp_path / "out", **WITH_BRIGHTNESS | options)


def test_broken_part_does_not_affect_runs_that_do_not_use_it(clips, tmp_path):
    with installed(tmp_path / "site", "import absent", ENTRY_POINTS):
        assert build(clips, tmp_path / "out")["rows"] == 2
        assert build(clips, tmp_path / "out")["reused"] == 2


@pytest.mark.parametrize(("name", "message"), [("caption", "is taken in t2v rows"), ("text", "Rename the entry point")])
def test_part_name_cannot_clash_with_a_column_or_a_builtin_part(clips, tmp_path, name, message):
    points = {"fvflow.parts": {name: "my_parts:BRIGHTNESS"}}
    with (
        installed(tmp_path / "site", example_with(name=repr(name)), points),
        pytest.raises(RequestError, match=message),
    ):
        build(clips, tmp_path / "out", extra_parts=name)


def test_part_that_needs_latents_works_beside_a_guided_rollout(clips, tmp_path):
    code = example_with(needs='("latent",)', **{"return": 'return [sample["latent"].mean(dim=0) for sample in batch]'})
    options = {"preprocess_task": "ode_trajectory", "num_inference_steps": 4} | WITH_BRIGHTNESS
    with installed(tmp_path / "site", code, ENTRY_POINTS):
        assert build(clips, tmp_path / "out", judged=True, **options)["encoded"]["brightness"] == 2
