"""A version that a training run has pinned outlives updates and `gc`."""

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
def updated(tmp_path):
    """A dataset, and its version before the update, which a run has pinned."""
    output = str(tmp_path / "out")
    version = build_prompts(tmp_path, output, "old", 2)["version"]
    pin(output, version, "/runs/a")
    build_prompts(tmp_path, output, "new", 2)
    return output, version


def test_a_pinned_version_opens_after_an_update_and_gc_until_its_last_pin_goes(tmp_path):
    output = str(tmp_path / "out")
    version = build_prompts(tmp_path, output, "old", 2)["version"]
    for run in ("/runs/a", "/runs/b"):
        pin(output, version, run)
    for word in ("newer", "newest"):
        build_prompts(tmp_path, output, word, 2)
    unpin(output, "/runs/a")
    collect_garbage(output)
    assert len(Storage(output).children("_fvflow/retired")) == 2
    assert words_in(open_dataset(output, version=version)) == ["old"] * 2
    assert [each.holder for each in dataset_status(output).pins] == ["/runs/b"]
    unpin(output, "/runs/b")
    collect_garbage(output)
    with pytest.raises(RequestError, match=f"Version {version} .* has lost 2 of its 2 files"):
        open_dataset(output, version=version)
    assert words_in(open_dataset(output, version=dataset_status(output).version)) == ["newest"] * 2


@pytest.mark.parametrize("damaged", [None, "pin", "manifest"])
def test_gc_names_the_pin_even_if_a_record_is_damaged_and_deleting_it_frees_the_files(updated, damaged):
    output, version = updated
    if damaged:
        pattern = "pins/*" if damaged == "pin" else f"manifests/{version:08d}.json"
        next(Path(output, "_fvflow").glob(pattern)).write_text("{")
    (warning,) = collect_garbage(output, force=True).warnings
    assert len(Storage(output).children("_fvflow/retired")) == 2
    Path(re.search(r"delete (\S+) and run `fvflow gc` again", warning)[1]).unlink()
    collect_garbage(output)
    assert Storage(output).children("_fvflow/retired") == []


def test_a_run_holds_one_pin(updated):
    output, _ = updated
    newest = dataset_status(output).version
    pin(output, newest, "/runs/a")
    assert [each.version for each in read_pins(Storage(output))] == [newest]


def test_a_pin_that_comes_too_late_for_a_running_gc_fails(updated):
    output, version = updated
    storage = Storage(output)
    unpin(output, "/runs/a")
    with ThreadPoolExecutor(1) as pool:
        with open_writer(storage, collecting=True):
            pinning = pool.submit(pin, output, version, "/runs/b")
            wait_until(lambda: read_pins(storage))
            storage.delete(f"_fvflow/retired/{storage.children('_fvflow/retired')[0]}")
        with pytest.raises(RequestError, match="has lost 1 of its 2 files"):
            pinning.result()


def test_a_running_update_blocks_neither_opening_nor_pinning_the_last_whole_version(updated):
    output, _ = updated
    with open_writer(Storage(output)) as writer:
        writer.commit(writer.manifest.model_copy(update={"unfinished": writer.manifest.request}))
        dataset = open_dataset(output)
        pin(output, dataset.manifest.version, "/runs/b")
        assert words_in(dataset) == ["new"] * 2
        assert dataset.manifest.is_whole is True
