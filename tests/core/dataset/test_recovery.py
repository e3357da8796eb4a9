"""Tests that damaged or missing dataset metadata (manifests and notes) is rebuilt without running a model."""

import shutil
from pathlib import Path

import pytest

from fastvideo_core import open_dataset
from fastvideo_core.dataset.cleanup import collect_garbage
from fastvideo_core.dataset.status import dataset_status
from fastvideo_core.dataset.verify import verify_dataset
from fastvideo_core.errors import RequestError
from fastvideo_core.files.storage import Storage
from tests.released.recipes import CLIPS, ROLLOUTS
from tests.support.datasets import (
    NOTHING,
    advised_rerun,
    assert_same_rows,
    build,
    build_prompts,
    forecast_of,
    live_files,
    rerun,
    words_in,
)
from tests.support.media import write_sample

RELEASED = Path(__file__).parents[2] / "released/format-1"


def manifests(dataset):
    return sorted((dataset / "_fvflow/manifests").iterdir())


def truncate_files(paths):
    for path in paths:
        path.write_bytes(path.read_bytes()[:20])


METADATA_LOSSES = {
    "newest manifest damaged": lambda dataset: truncate_files(manifests(dataset)[-1:]),
    "newest manifest gone": lambda dataset: manifests(dataset)[-1].unlink(),
    "manifests damaged": lambda dataset: truncate_files(manifests(dataset)),
    "manifests gone": lambda dataset: shutil.rmtree(dataset / "_fvflow/manifests"),
    "notes damaged": lambda dataset: truncate_files((dataset / "_fvflow/notes").iterdir()),
    "notes gone": lambda dataset: shutil.rmtree(dataset / "_fvflow/notes"),
    "all gone": lambda dataset: shutil.rmtree(dataset / "_fvflow"),
}


def mostly_slow(*fast):
    return [pytest.param(loss, marks=() if loss in fast else pytest.mark.slow) for loss in METADATA_LOSSES]


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    """Build a dataset of three clips in two shards, with one rejected clip and validation rows."""
    root = tmp_path_factory.mktemp("sound")
    clips = shutil.copytree(RELEASED / "input", root / "input")
    build(clips, root / "out", **CLIPS | {"validation_dataset_file": clips / "prompts.json"})
    return root


@pytest.fixture
def dataset(intact, tmp_path):
    return shutil.copytree(intact / "out", tmp_path / "my data")


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Return a copy of the first release's datasets, as the working directory and with an empty cache."""
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "stored"))
    monkeypatch.setenv("FVFLOW_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "stored"


def data_files(dataset):
    return {path: path.read_bytes() for path in dataset.glob("*_parquet_dataset/*")}


def assert_gc_keeps_data_files(dataset):
    before = data_files(dataset)
    try:
        collect_garbage(str(dataset), force=True)
    except RequestError as refusal:
        assert advised_rerun(refusal) == str(dataset)  # noqa: PT017 - it may refuse, or find nothing to remove
    assert data_files(dataset) == before


def assert_repaired(dataset, original):
    collect_garbage(str(dataset))
    assert verify_dataset(str(dataset)).problems == []
    status = dataset_status(str(dataset))
    assert status.state == "complete"
    assert status.rejections == {"empty": 1}
    assert len(open_dataset(dataset / "validation_parquet_dataset")) == 2
    assert_same_rows(dataset, original, tolerance=0)


@pytest.mark.parametrize("loss", METADATA_LOSSES)
def test_rerun_rebuilds_lost_metadata_without_encoding_even_after_gc(intact, dataset, tmp_path, loss):
    files = data_files(dataset)
    key = open_dataset(dataset).content_key()
    METADATA_LOSSES[loss](dataset)
    assert_gc_keeps_data_files(dataset)
    summary = rerun(dataset, cache_dir=tmp_path / "empty")
    assert summary["encoded"] == NOTHING
    assert summary["reused"] == 3
    assert_repaired(dataset, intact / "out")
    assert data_files(dataset) == files
    assert open_dataset(dataset).content_key() == key


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["newest manifest gone", "notes gone", "all gone"])
@pytest.mark.parametrize(("name", "options"), [("clips", CLIPS), ("rollouts", ROLLOUTS)], ids=["clips", "rollouts"])
def test_preprocess_rebuilds_lost_metadata_of_a_first_release_dataset(released, name, options, loss):
    METADATA_LOSSES[loss](released / name)
    assert_gc_keeps_data_files(released / name)
    assert build("input", name, **options)["encoded"] == NOTHING
    assert_repaired(released / name, RELEASED / name)


@pytest.mark.parametrize("loss", ["newest manifest damaged", "manifests gone"])
def test_command_suggested_by_a_manifest_error_repairs_the_dataset(intact, dataset, loss):
    METADATA_LOSSES[loss](dataset)
    with pytest.raises(RequestError) as refusal:
        dataset_status(str(dataset))
    assert "delete" not in str(refusal.value).lower()
    assert rerun(advised_rerun(refusal.value))["encoded"] == NOTHING
    assert_repaired(dataset, intact / "out")


@pytest.mark.parametrize("loss", ["newest manifest gone", "notes gone"])
def test_status_and_verify_detect_missing_metadata_that_rerun_repairs(dataset, loss):
    METADATA_LOSSES[loss](dataset)
    status = dataset_status(str(dataset))
    assert status.state == "incomplete"
    assert f"Run `fvflow rerun '{dataset}'`" in status.warnings[0]
    assert not verify_dataset(str(dataset)).passed
    assert rerun(dataset)["encoded"] == NOTHING
    assert verify_dataset(str(dataset)).passed


def test_rerun_asks_for_the_original_command_when_the_settings_are_lost(released):
    METADATA_LOSSES["manifests gone"](released / "clips")
    with pytest.raises(RequestError, match="Run its `fvflow preprocess` command again"):
        rerun("clips")
    assert build("input", "clips", **CLIPS)["encoded"] == NOTHING


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["notes gone", "all gone"])
@pytest.mark.parametrize("age", ["new", "released"])
def test_changed_settings_still_need_force_after_metadata_is_lost(released, dataset, age, loss):
    dataset = dataset if age == "new" else released / "clips"
    METADATA_LOSSES[loss](dataset)
    other = CLIPS | {"num_frames": 5}
    assert "would refuse" in forecast_of("input", dataset, **other)["warnings"][0]
    with pytest.raises(RequestError, match=r"3 of the 3 stored rows .*frames 9 -> 5.* pass --force"):
        build("input", dataset, **other)
    assert build("input", dataset, **other, force=True)["encoded"] == NOTHING | {"vae": 3}


@pytest.mark.slow
@pytest.mark.parametrize("age", ["new", "released"])
def test_inputs_changed_while_metadata_was_lost_are_reencoded(released, dataset, age):
    dataset = dataset if age == "new" else released / "clips"
    if age == "released":  # only the cache can tell that a clip was replaced by one of its length
        build("input", dataset, **CLIPS)
        build("input", "elsewhere", **CLIPS)
    METADATA_LOSSES["all gone"](dataset)
    write_sample(Path("input"), "0.mp4", Path("input/0.txt").read_text(), seed=7)
    Path("input/2.txt").write_text("another caption")
    assert build("input", dataset, **CLIPS)["encoded"] == NOTHING | {"vae": 1, "text": 1}
    build("input", "fresh", **CLIPS)
    assert_same_rows(dataset, released / "fresh")


def test_undetectable_clip_replacement_gives_a_warning_with_a_working_fix(released):
    METADATA_LOSSES["all gone"](released / "clips")
    clip = write_sample(Path("input"), "1.mp4", Path("input/1.txt").read_text(), seed=7)
    assert "take it out of the input for one run" in build("input", "clips", **CLIPS)["warnings"][0]

    # Follow the warning's advice: take the clip out of the input for one run.
    clip.rename("aside")
    build("input", "clips", **CLIPS)
    Path("aside").rename(clip)
    build("input", "clips", **CLIPS)
    build("input", "fresh", **CLIPS)
    assert_same_rows(released / "clips", released / "fresh")


@pytest.mark.parametrize("age", ["new", "released"])
def test_only_the_damaged_tensor_is_reencoded_after_metadata_is_lost(released, dataset, age):
    dataset = dataset if age == "new" else released / "clips"
    METADATA_LOSSES["all gone"](dataset)
    path = Path(live_files(dataset)[0])
    data = bytearray(path.read_bytes())
    data[1000] ^= 1  # within the first row's latent
    path.write_bytes(data)
    assert build("input", dataset, **CLIPS)["encoded"] == NOTHING | {"vae": 1}
    assert verify_dataset(str(dataset)).passed
    assert_same_rows(dataset, RELEASED / "clips")


@pytest.mark.parametrize(
    ("output", "collected"),
    [("disk", False), ("disk", True), pytest.param("s3", False, marks=pytest.mark.slow)],
    indirect=["output"],
)
def test_losing_the_manifest_of_an_update_does_not_restore_the_old_rows(tmp_path, output, collected):
    build_prompts(tmp_path, output, "old")
    version = build_prompts(tmp_path, output, "new")["version"]
    if collected:
        collect_garbage(output)
    Storage(output).delete(f"_fvflow/manifests/{version:08d}.json")
    summary = collect_garbage(output, force=True)
    assert summary.removed_files == 0
    assert f"Run `fvflow rerun {output}`" in summary.warnings[0]
    assert rerun(output)["encoded"] == NOTHING
    collect_garbage(output)
    assert words_in(open_dataset(output)) == ["new"] * 4
    assert Storage(output).children("_fvflow/retired") == []


def test_gc_keeps_retired_files_that_no_manifest_lists(tmp_path):
    output = tmp_path / "out"
    for word in ("old", "new"):
        build_prompts(tmp_path, output, word)
    METADATA_LOSSES["manifests gone"](output)
    rerun(output)
    (warning,) = collect_garbage(str(output), force=True).warnings
    assert "what replaced 4 retired files" in warning
    shutil.rmtree(output / "_fvflow/retired")
    assert verify_dataset(str(output)).passed is True
    assert collect_garbage(str(output)).warnings == []


def test_gc_keeps_the_retired_file_of_a_lost_shard_for_rerun_to_reuse(intact, dataset, tmp_path):
    clips = shutil.copytree(intact / "input", tmp_path / "input")
    (clips / "0.txt").write_text("another caption")
    build(clips, dataset)
    Path(live_files(dataset)[0]).unlink()
    summary = collect_garbage(str(dataset), force=True)
    assert summary.removed_files == 0
    assert f"Run `fvflow rerun '{dataset}'`" in summary.warnings[0]
    assert rerun(dataset)["encoded"] == NOTHING | {"text": 1}
    assert collect_garbage(str(dataset)).removed_files > 0


def test_content_key_depends_only_on_the_rows(intact, tmp_path):
    build(shutil.copytree(intact / "input", tmp_path / "moved"), tmp_path / "out", samples_per_file=2)
    assert open_dataset(tmp_path / "out").content_key() == open_dataset(intact / "out").content_key()
