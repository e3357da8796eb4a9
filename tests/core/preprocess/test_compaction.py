"""Tests that many small updates leave few shards and little metadata, without changing the rows."""

import random
from pathlib import Path

import pytest

from fastvideo_core import open_dataset
from fastvideo_core.dataset import paths
from fastvideo_core.dataset.cleanup import collect_garbage
from fastvideo_core.dataset.manifest import Manifest, Shard
from fastvideo_core.dataset.metadata_files import read_input_metadata, write_input_metadata
from fastvideo_core.dataset.verify import verify_dataset
from fastvideo_core.files.cache import Cache, InputMetadata
from fastvideo_core.files.storage import Storage
from fastvideo_core.preprocess.plan import shards_to_merge
from tests.support.datasets import NOTHING, assert_same_rows, begun, build, forecast_of, live_files, raw_rows

TEXT_ONLY = {"preprocess_task": "text_only"}


@pytest.mark.parametrize("first", [[8] * 13, [16] * 63, [1] * 200, list(range(1, 40))], ids=len)
def test_200_updates_leave_at_most_20_shards_and_copy_each_row_only_a_few_times(first):
    rows = list(first)
    copied = 0
    for _ in range(200):
        shards = [Shard(name=f"{at:03d}", rows=count) for at, count in enumerate(rows)]
        for group in shards_to_merge(shards, 256, 1e9):
            shards = [*(each for each in shards if each not in group), Shard(name="", rows=sum(s.rows for s in group))]
            copied += shards[-1].rows
        rows = [*(each.rows for each in shards), 1]
    assert sum(rows) == sum(first) + 200
    assert len(rows) <= 20
    assert max(rows) <= 256
    assert copied < 5 * sum(rows)


@pytest.fixture
def prompts(tmp_path, output):
    """Store twelve prompts, one per shard, then add a thirteenth to the prompt file and return its path."""
    (file := tmp_path / "p.txt").write_text("".join(f"prompt {number}\n" for number in range(12)))
    build(file, output, **TEXT_ONLY, samples_per_file=1)
    file.write_text(file.read_text() + "a new one\n")
    return file


def test_update_merges_small_shards_without_reencoding_or_disturbing_an_open_reader(prompts, output, tmp_path):
    reader = open_dataset(output)
    assert reader[0]["caption"] == "prompt 0"
    assert forecast_of(prompts, output, **TEXT_ONLY)["to_encode"] == NOTHING | {"text": 1}
    summary = build(prompts, output, **TEXT_ONLY)
    assert [summary[name] for name in ("written", "reused", "merged_shards", "shards")] == [1, 12, 12, 2]
    assert summary["encoded"] == NOTHING | {"text": 1}
    assert [row["caption"] for row in reader] == [f"prompt {number}" for number in range(12)]
    assert collect_garbage(output).removed_files >= 24
    assert verify_dataset(output).problems == []
    build(prompts, tmp_path / "fresh", **TEXT_ONLY)
    assert_same_rows(output, tmp_path / "fresh")


def test_failed_merge_loses_no_rows(prompts, output):
    summary = build(prompts, output, **TEXT_ONLY, failing=["shard-00013"])
    assert [summary[name] for name in ("rows", "failed", "failed_shards", "shards")] == [13, 0, {}, 13]
    assert "could not be merged" in summary["warnings"][-1]
    assert verify_dataset(output).problems == []


@pytest.mark.parametrize("order", [1, -1])
def test_interrupted_merge_publishes_each_row_once(prompts, output, order):
    with pytest.raises(KeyboardInterrupt), begun(prompts, output, **TEXT_ONLY, commit_seconds=0) as (version, builder):  # noqa: PT012
        for job in version.plan.jobs[::order]:
            version.record(builder.build(job))
        raise KeyboardInterrupt
    assert len({row["id"] for row in raw_rows(output)}) == len(raw_rows(output)) == 13
    assert build(prompts, output, **TEXT_ONLY)["encoded"] == NOTHING
    assert len(raw_rows(output)) == 13
    assert verify_dataset(output).problems == []


def test_merged_shard_is_recovered_when_its_manifest_is_lost(prompts, output):
    summary = build(prompts, output, **TEXT_ONLY)
    Storage(output).delete(paths.numbered_path(paths.MANIFESTS, summary["version"]))
    assert build(prompts, output, **TEXT_ONLY)["encoded"] == NOTHING
    assert len(live_files(output)) == 2
    assert len(raw_rows(output)) == 13
    assert verify_dataset(output).problems == []


def test_input_metadata_is_written_incrementally_and_stale_entries_are_removed(tmp_path):
    storage = Storage(str(tmp_path / "out"))
    cache = Cache(str(tmp_path / "cache"))
    rng = random.Random(0)
    metadata_files = []
    current_metadata = {f"probe:{number}": number for number in range(1000)}

    def update():
        facts, is_incomplete = read_input_metadata(
            storage, Manifest(facts=next(iter(metadata_files), None), later_facts=metadata_files[1:])
        )
        known = facts.recall(current_metadata, cache)
        facts.add({key: value for key, value in current_metadata.items() if known.get(key) != value}, used=True)
        metadata_files[:] = write_input_metadata(storage, facts, metadata_files, keep_unused=False)
        assert not is_incomplete
        return known

    def stored_bytes():
        return sum(path.stat().st_size for path in Path(storage.root, paths.METADATA).iterdir())

    update()
    initial_bytes = stored_bytes()

    # Forty small updates add few files and few bytes.
    for number in range(40):
        current_metadata |= {f"new:{number}": 0, f"probe:{rng.randrange(1000)}": -number}
        update()
    assert update() == current_metadata
    assert len(metadata_files) <= 6
    assert stored_bytes() < 1.5 * initial_bytes

    # Once most inputs are gone, their entries are removed.
    current_metadata = dict(list(current_metadata.items())[:100])
    update()
    assert (
        read_input_metadata(storage, Manifest(facts=metadata_files[0], later_facts=metadata_files[1:]))[
            0
        ].keys_in_files()
        == current_metadata.keys()
    )
    assert write_input_metadata(storage, InputMetadata(), [], keep_unused=False) == []
