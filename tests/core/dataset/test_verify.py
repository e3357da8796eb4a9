"""Tests that `verify_dataset` finds damage, and that the next build repairs it."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fastvideo_core.dataset.cleanup import collect_garbage
from fastvideo_core.dataset.status import dataset_status
from fastvideo_core.dataset.verify import verify_dataset
from fastvideo_core.errors import RequestError
from tests.support.datasets import NOTHING, assert_same_rows, build, live_files


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[1000] ^= 1  # within the first row's latent
    path.write_bytes(data)


def rewrite_first_value(path, column, change):
    """Change one value in the first row, and leave the parquet file valid."""
    table = pq.read_table(path)
    first, *rest = table[column].to_pylist()
    changed = pa.array([change(first), *rest], table.schema.field(column).type)
    pq.write_table(table.set_column(table.schema.get_field_index(column), column, changed), path)


def doubled(data):
    return (np.frombuffer(data, np.float32) * 2).tobytes()


# For each kind of damage: how to cause it, and the encoder calls that its repair needs.
DAMAGE = {
    "a flipped bit": (flip_a_bit, {"vae": 1}),
    "other values": (lambda path: rewrite_first_value(path, "vae_latent_bytes", doubled), {"vae": 1}),
    "cut short": (lambda path: path.write_bytes(path.read_bytes()[:5000]), {"vae": 2, "text": 2}),
    "deleted": (Path.unlink, {"vae": 2, "text": 2}),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_verify_marks_a_damaged_shard_and_only_the_damaged_tensors_are_reencoded(intact, dataset, damage):
    apply, encoded = DAMAGE[damage]
    first, second = live_files(dataset)
    apply(Path(first))
    assert verify_dataset(str(dataset)).damaged == ["shard-00000"]
    assert [shard.state for shard in dataset_status(str(dataset)).shards] == ["damaged", "done"]
    assert build(intact / "in", dataset)["encoded"] == NOTHING | encoded
    assert verify_dataset(str(dataset)).passed
    assert second in live_files(dataset)
    assert_same_rows(dataset, intact / "out")


def edit_manifest(dataset, edit):
    path = max((dataset / "_fvflow/manifests").iterdir())
    manifest = json.loads(path.read_text())
    edit(manifest)
    path.write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("column", "change", "problem"),
    [
        ("vae_latent_bytes", lambda data: np.float32("nan").tobytes() + data[4:], "NaN"),
        ("vae_latent_shape", lambda _: [16, 4, 3, 4], "has shape [16, 4, 3, 4], not [16, 3, 4, 4]"),
        ("text_embedding_shape", lambda shape: [shape[0] + 1, 32], "do not make a float32 tensor"),
        ("id", lambda _: "other", "not the 2 that were recorded"),
    ],
)
def test_verify_finds_invalid_rows_even_when_the_checksum_matches(dataset, column, change, problem):
    path = Path(live_files(dataset)[0])
    rewrite_first_value(path, column, change)
    edit_manifest(
        dataset, lambda manifest: manifest["shards"][0].update(sha256=hashlib.sha256(path.read_bytes()).hexdigest())
    )
    assert problem in verify_dataset(str(dataset)).problems[0]


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda manifest: manifest["shards"].append(manifest["shards"][0] | {"name": "shard-00009"}), "more than once"),
        (lambda manifest: manifest["counts"].update(inputs=5), "do not add up"),
        (lambda manifest: manifest["request"]["recipe"].update(schema="i2v"), "has the schema t2v, not i2v"),
    ],
)
def test_verify_finds_duplicate_ids_wrong_counts_and_a_wrong_schema(dataset, edit, problem):
    edit_manifest(dataset, edit)
    assert problem in verify_dataset(str(dataset)).problems[0]


@pytest.mark.parametrize("key", ["format_version", "version"])
def test_manifest_without_a_version_is_reported_as_damaged(dataset, key):
    edit_manifest(dataset, lambda manifest: manifest.pop(key))
    with pytest.raises(RequestError, match=r"\.json is damaged\. Restore it"):
        dataset_status(str(dataset))


def test_missing_shard_index_is_rebuilt(intact, dataset):
    next((dataset / "_fvflow/notes").glob("index-*")).unlink()
    assert len(verify_dataset(str(dataset)).damaged) == 1
    assert build(intact / "in", dataset)["written"] == 2
    assert verify_dataset(str(dataset)).passed


def test_advised_rerun_names_the_failed_shards_as_well_as_the_damaged_ones(dataset):
    def add_failed_shard(manifest):
        manifest["shards"].append({"name": "shard-00009", "state": "failed", "error": "a timeout"})

    flip_a_bit(Path(live_files(dataset)[0]))
    edit_manifest(dataset, add_failed_shard)
    command = verify_dataset(str(dataset)).rerun_advice().command
    assert command == f"fvflow rerun {dataset} --shard shard-00000,shard-00009"


def test_stray_file_is_reported_but_never_modified(intact, dataset):
    stray = dataset / "combined_parquet_dataset/.hidden/mine.parquet"
    stray.parent.mkdir()
    stray.write_text("mine")
    build(intact / "in", dataset)
    collect_garbage(str(dataset))
    assert "mine.parquet is not part of the dataset" in verify_dataset(str(dataset)).problems[0]
    assert dataset_status(str(dataset)).fastvideo_ready is False
    assert stray.read_text() == "mine"
