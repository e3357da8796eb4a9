"""Manifests and notes that are damaged or gone cost no row and no model call."""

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


def garble(paths):
    for path in paths:
        path.write_bytes(path.read_bytes()[:20])


LOSSES = {
    "newest manifest damaged": lambda dataset: garble(manifests(dataset)[-1:]),
    "newest manifest gone": lambda dataset: manifests(dataset)[-1].unlink(),
    "manifests damaged": lambda dataset: garble(manifests(dataset)),
    "manifests gone": lambda dataset: shutil.rmtree(dataset / "_fvflow/manifests"),
    "notes damaged": lambda dataset: garble((dataset / "_fvflow/notes").iterdir()),
    "notes gone": lambda dataset: shutil.rmtree(dataset / "_fvflow/notes"),
    "all gone": lambda dataset: shutil.rmtree(dataset / "_fvflow"),
}


def mostly_slow(*fast):
    return [pytest.param(loss, marks=() if loss in fast else pytest.mark.slow) for loss in LOSSES]


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """Three clips in two shards, one rejected clip, and validation rows."""
    root = tmp_path_factory.mktemp("sound")
    clips = shutil.copytree(RELEASED / "input", root / "input")
    build(clips, root / "out", **CLIPS | {"validation_dataset_file": clips / "prompts.json"})
    return root


@pytest.fixture
def dataset(sound, tmp_path):
    return shutil.copytree(sound / "out", tmp_path / "my data")


@pytest.fixture
def released(tmp_path, monkeypatch):
    """In a copy, on a machine that has never seen the clips."""
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "stored"))
    monkeypatch.setenv("FVFLOW_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "stored"


def data_of(dataset):
    return {path: path.read_bytes() for path in dataset.glob("*_parquet_dataset/*")}


def assert_gc_takes_nothing(dataset):
    before = data_of(dataset)
    try:
        collect_garbage(str(dataset), force=True)
    except RequestError as refusal:
        assert advised_rerun(refusal) == str(dataset)  # noqa: PT017 - it may refuse, or find nothing to remove
    assert data_of(dataset) == before


def assert_mended(dataset, original):
    collect_garbage(str(dataset))
    assert verify_dataset(str(dataset)).problems == []
    status = dataset_status(str(dataset))
    assert status.state == "complete"
    assert status.rejections == {"empty": 1}
    assert len(open_dataset(dataset / "validation_parquet_dataset")) == 2
    assert_same_rows(dataset, original, tolerance=0)


@pytest.mark.parametrize("loss", LOSSES)
def test_lost_records_survive_gc_and_rerun_rebuilds_them_without_a_model(sound, dataset, tmp_path, loss):
    files = data_of(dataset)
    key = open_dataset(dataset).content_key()
    LOSSES[loss](dataset)
    assert_gc_takes_nothing(dataset)
    summary = rerun(dataset, cache_dir=tmp_path / "empty")
    assert summary["encoded"] == NOTHING
    assert summary["reused"] == 3
    assert_mended(dataset, sound / "out")
    assert data_of(dataset) == files
    assert open_dataset(dataset).content_key() == key


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["newest manifest gone", "notes gone", "all gone"])
@pytest.mark.parametrize(("name", "options"), [("clips", CLIPS), ("rollouts", ROLLOUTS)], ids=["clips", "rollouts"])
def test_so_does_the_same_preprocess_for_a_dataset_of_the_first_release(released, name, options, loss):
    LOSSES[loss](released / name)
    assert_gc_takes_nothing(released / name)
    assert build("input", name, **options)["encoded"] == NOTHING
    assert_mended(released / name, RELEASED / name)


@pytest.mark.parametrize("loss", ["newest manifest damaged", "manifests gone"])
def test_the_command_in_the_message_about_a_manifest_mends_it(sound, dataset, loss):
    LOSSES[loss](dataset)
    with pytest.raises(RequestError) as refusal:
        dataset_status(str(dataset))
    assert "delete" not in str(refusal.value).lower()
    assert rerun(advised_rerun(refusal.value))["encoded"] == NOTHING
    assert_mended(dataset, sound / "out")


@pytest.mark.parametrize("loss", ["newest manifest gone", "notes gone"])
def test_status_and_verify_notice_a_silent_loss_and_advise_rerun(dataset, loss):
    LOSSES[loss](dataset)
    status = dataset_status(str(dataset))
    assert status.state == "incomplete"
    assert "Run `fvflow rerun`" in status.warnings[0]
    assert not verify_dataset(str(dataset)).passed
    assert rerun(dataset)["encoded"] == NOTHING
    assert verify_dataset(str(dataset)).passed


def test_rerun_asks_for_the_command_where_no_file_holds_the_settings(released):
    LOSSES["manifests gone"](released / "clips")
    with pytest.raises(RequestError, match="Run its `fvflow preprocess` command again"):
        rerun("clips")
    assert build("input", "clips", **CLIPS)["encoded"] == NOTHING


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["notes gone", "all gone"])
@pytest.mark.parametrize("age", ["new", "released"])
def test_other_settings_are_still_refused(released, dataset, age, loss):
    dataset = dataset if age == "new" else released / "clips"
    LOSSES[loss](dataset)
    other = CLIPS | {"num_frames": 5}
    assert "would refuse" in forecast_of("input", dataset, **other)["warnings"][0]
    with pytest.raises(RequestError, match=r"3 of the 3 stored rows .*frames 9 -> 5.* pass --force"):
        build("input", dataset, **other)
    assert build("input", dataset, **other, force=True)["encoded"] == NOTHING | {"vae": 3}


@pytest.mark.slow
@pytest.mark.parametrize("age", ["new", "released"])
def test_what_changed_meanwhile_is_made_again(released, dataset, age):
    dataset = dataset if age == "new" else released / "clips"
    if age == "released":  # only the cache can tell that a clip was replaced by one of its length
        build("input", dataset, **CLIPS)
        build("input", "elsewhere", **CLIPS)
    LOSSES["all gone"](dataset)
    write_sample(Path("input"), "0.mp4", Path("input/0.txt").read_text(), seed=7)
    Path("input/2.txt").write_text("another caption")
    assert build("input", dataset, **CLIPS)["encoded"] == NOTHING | {"vae": 1, "text": 1}
    build("input", "fresh", **CLIPS)
    assert_same_rows(dataset, released / "fresh")


def test_a_clip_that_cannot_be_told_from_the_old_one_is_warned_of_and_the_advice_helps(released):
    LOSSES["all gone"](released / "clips")
    clip = write_sample(Path("input"), "1.mp4", Path("input/1.txt").read_text(), seed=7)
    assert "take it out of the input for one run" in build("input", "clips", **CLIPS)["warnings"][0]
    clip.rename("aside")
    build("input", "clips", **CLIPS)
    Path("aside").rename(clip)
    build("input", "clips", **CLIPS)
    build("input", "fresh", **CLIPS)
    assert_same_rows(released / "clips", released / "fresh")


@pytest.mark.parametrize("age", ["new", "released"])
def test_a_damaged_tensor_alone_is_made_again(released, dataset, age):
    dataset = dataset if age == "new" else released / "clips"
    LOSSES["all gone"](dataset)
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
def test_the_lost_manifest_of_an_update_does_not_bring_back_the_old_rows(tmp_path, output, collected):
    build_prompts(tmp_path, output, "old")
    version = build_prompts(tmp_path, output, "new")["version"]
    if collected:
        collect_garbage(output)
    Storage(output).delete(f"_fvflow/manifests/{version:08d}.json")
    summary = collect_garbage(output, force=True)
    assert summary.removed_files == 0
    assert "Run `fvflow rerun`" in summary.warnings[0]
    assert rerun(output)["encoded"] == NOTHING
    collect_garbage(output)
    assert words_in(open_dataset(output)) == ["new"] * 4
    assert Storage(output).children("_fvflow/retired") == []


def test_gc_keeps_retired_files_that_no_manifest_accounts_for(tmp_path):
    output = tmp_path / "out"
    for word in ("old", "new"):
        build_prompts(tmp_path, output, word)
    LOSSES["manifests gone"](output)
    rerun(output)
    (warning,) = collect_garbage(str(output), force=True).warnings
    assert "what replaced 4 retired files" in warning
    shutil.rmtree(output / "_fvflow/retired")
    assert verify_dataset(str(output)).passed is True
    assert collect_garbage(str(output)).warnings == []


def test_gc_keeps_the_older_file_of_a_shard_that_is_lost_and_rerun_takes_from_it(sound, dataset, tmp_path):
    clips = shutil.copytree(sound / "input", tmp_path / "input")
    (clips / "0.txt").write_text("another caption")
    build(clips, dataset)
    Path(live_files(dataset)[0]).unlink()
    summary = collect_garbage(str(dataset), force=True)
    assert summary.removed_files == 0
    assert "Run `fvflow rerun` first" in summary.warnings[0]
    assert rerun(dataset)["encoded"] == NOTHING | {"text": 1}
    assert collect_garbage(str(dataset)).removed_files > 0


def test_the_same_rows_have_the_same_content_key_whichever_run_wrote_them(sound, tmp_path):
    build(shutil.copytree(sound / "input", tmp_path / "moved"), tmp_path / "out", samples_per_file=2)
    assert open_dataset(tmp_path / "out").content_key() == open_dataset(sound / "out").content_key()
