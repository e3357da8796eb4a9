"""Tests pins, which protect the dataset version that a training run uses from garbage collection (`gc`)."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fastvideo_core import open_dataset
from fastvideo_core.dataset.cleanup import collect_garbage
from fastvideo_core.dataset.lease import pin, read_pins, unpin
from fastvideo_core.dataset.status import dataset_status
from fastvideo_core.dataset.writer import open_writer
from fastvideo_core.errors import RequestError
from fastvideo_core.files.storage import Storage
from tests.support.datasets import build_prompts, words_in
from tests.support.s3 import wait_until


@pytest.fixture
def updated_dataset(tmp_path):
    """Return an updated dataset's path, and its previous version, which the run /runs/a has pinned."""
    output = str(tmp_path / "out")
    version = build_prompts(tmp_path, output, "old", 2)["version"]
    pin(output, version, "/runs/a")
    build_prompts(tmp_path, output, "new", 2)
    return output, version


def test_pinned_version_survives_updates_and_gc_until_its_last_pin_is_removed(tmp_path):
    output = str(tmp_path / "out")
    version = build_prompts(tmp_path, output, "old", 2)["version"]
    for run in ("/runs/a", "/runs/b"):
        pin(output, version, run)
    for word in ("newer", "newest"):
        build_prompts(tmp_path, output, word, 2)

    # One pin is left, so the old version stays readable.
    unpin(output, "/runs/a")
    collect_garbage(output)
    assert len(Storage(output).children("_fvflow/retired")) == 2
    assert words_in(open_dataset(output, version=version)) == ["old"] * 2
    assert [each.holder for each in dataset_status(output).pins] == ["/runs/b"]

    # Without a pin, gc removes the old version's files.
    unpin(output, "/runs/b")
    collect_garbage(output)
    with pytest.raises(RequestError, match=f"Version {version} .* has lost 2 of its 2 files"):
        open_dataset(output, version=version)
    assert words_in(open_dataset(output, version=dataset_status(output).version)) == ["newest"] * 2


@pytest.mark.parametrize("damaged", [None, "pin", "manifest"])
def test_gc_warning_names_the_pin_file_to_delete_even_when_metadata_is_damaged(updated_dataset, damaged):
    output, version = updated_dataset
    if damaged:
        pattern = "pins/*" if damaged == "pin" else f"manifests/{version:08d}.json"
        next(Path(output, "_fvflow").glob(pattern)).write_text("{")
    (warning,) = collect_garbage(output, force=True).warnings
    assert len(Storage(output).children("_fvflow/retired")) == 2
    Path(re.search(r"delete (\S+) and run `fvflow gc /\S+` again", warning)[1]).unlink()
    collect_garbage(output)
    assert Storage(output).children("_fvflow/retired") == []


def test_new_pin_replaces_the_previous_pin_of_the_same_run(updated_dataset):
    output, _ = updated_dataset
    newest = dataset_status(output).version
    pin(output, newest, "/runs/a")
    assert [each.version for each in read_pins(Storage(output))] == [newest]


def test_pin_fails_when_a_running_gc_deletes_files_of_its_version(updated_dataset):
    output, version = updated_dataset
    storage = Storage(output)
    unpin(output, "/runs/a")
    with ThreadPoolExecutor(1) as pool:
        with open_writer(storage, collecting=True):
            pinning = pool.submit(pin, output, version, "/runs/b")
            wait_until(lambda: read_pins(storage))
            storage.delete(f"_fvflow/retired/{storage.children('_fvflow/retired')[0]}")
        with pytest.raises(RequestError, match="has lost 1 of its 2 files"):
            pinning.result()


def test_last_complete_version_can_be_opened_and_pinned_during_an_update(updated_dataset):
    output, _ = updated_dataset
    with open_writer(Storage(output)) as writer:
        writer.commit(writer.manifest.model_copy(update={"unfinished": writer.manifest.request}))
        dataset = open_dataset(output)
        pin(output, dataset.manifest.version, "/runs/b")
        assert words_in(dataset) == ["new"] * 2
        assert dataset.manifest.is_whole is True
