"""Counts object store requests, which must grow with listing pages and shards, and not with clips or rows."""

import re

import fsspec
import pytest

from fastvideo_core import open_dataset
from fastvideo_core.dataset.verify import verify_dataset
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.fetch import map_small_requests
from fastvideo_core.files.listing import children, tree
from fastvideo_core.files.storage import Storage
from fastvideo_core.inputs.detect import read_entries
from fastvideo_core.inputs.settings import SourceSettings
from fastvideo_core.models.families import open_model
from fastvideo_core.training.data.datasets import TrainingData
from fastvideo_core.training.settings import TrainSettings
from tests.support.datasets import NOTHING, build, forecast_of, raw_rows
from tests.support.media import sidecar_folder, write_sample
from tests.support.strict_s3 import strict as strict


def upload(folder, url):
    for path in folder.iterdir():
        Storage(url).write(path.name, path.read_bytes())


def requests_matching(pattern, requests):
    return sorted(request.replace("team/", "") for request in requests if re.search(pattern, request))


def test_clips_are_requested_only_while_they_are_new_to_the_dataset(strict, tmp_path):
    source = f"{strict.url}/in"
    output = f"{strict.url}/out"
    write_sample(sidecar_folder(tmp_path / "in", 2), "short.mp4", "short", count=5)
    upload(tmp_path / "in", source)
    options = {"frame_buckets": "5", "max_height": 128, "max_width": 128}  # the reads of smaller rows are merged

    def with_an_empty_cache(work, name):
        """Return the result of `work` and the requests that it made. `strict.requests()` also clears the log."""
        strict.requests()
        return work(source, output, cache_dir=tmp_path / name, **options), strict.requests()

    # Planning requests each input file once.
    _, requests_made = with_an_empty_cache(forecast_of, "first")
    assert requests_matching("in/", requests_made) == [
        f"GET in/{path.name}" for path in sorted((tmp_path / "in").iterdir())
    ]
    with_an_empty_cache(build, "second")

    # A build with nothing to do reads no inputs, shards or notes.
    summary, requests_made = with_an_empty_cache(build, "third")
    assert summary["encoded"] == NOTHING
    assert requests_matching(r"in/|parquet|notes/", requests_made) == []

    # Verifying reads the one shard once.
    strict.requests()
    assert verify_dataset(output).passed
    assert len(requests_matching(r"\.parquet", strict.requests())) == 1

    # Shapes and ids come from the index alone.
    dataset = open_dataset(output)
    rows = raw_rows(output)
    strict.requests()
    assert dataset.indexed_shapes() == [tuple(row["vae_latent"].shape) for row in rows]
    assert dataset.ids() == [row["id"] for row in rows]
    assert [name.partition("-")[0] for name in requests_matching(".", strict.requests())] == [
        "GET out/_fvflow/notes/index"
    ]

    # An update requests only the new clip.
    write_sample(tmp_path / "new", "new.mp4", "new")
    upload(tmp_path / "new", source)
    summary, requests_made = with_an_empty_cache(build, "fourth")
    assert summary["written"] == 1
    assert summary["reused"] == 3
    assert requests_matching(r"in/(?!new)", requests_made) == []


@pytest.mark.slow
def test_training_startup_requests_do_not_grow_with_the_row_count(strict, tmp_path):
    def requests_for(count):
        output = f"{strict.url}/{count}"
        build(sidecar_folder(tmp_path / f"{count}", count), output, max_height=128, max_width=128)
        values = {"model_path": "tiny", "data_path": output, "output_dir": tmp_path / "run", "held_out_samples": 1}
        strict.requests()
        assert TrainingData(TrainSettings.parse(values), open_model("tiny", Cache())).samples == count - 1
        return len(strict.requests())

    assert requests_for(8) <= requests_for(2) + 1  # a longer footer takes a second read


def test_files_in_a_table_are_found_by_listing_and_not_one_request_each(strict, tmp_path):
    names = [f"{number}/clip.mp4" for number in range(50)]
    map_small_requests(lambda name: Storage(strict.url).write(f"in/{name}", b"x"), names)
    (tmp_path / "urls.csv").write_text(
        "path,text\n" + "".join(f"{strict.url}/in/{name},a\n" for name in [*names, "no.mp4"])
    )
    Storage(strict.url).write("in/t.csv", ("path,text\n" + "".join(f"{name},a\n" for name in names)).encode())
    for table in (tmp_path / "urls.csv", f"{strict.url}/in/t.csv"):
        strict.requests()
        entries = read_entries(SourceSettings(input=table), Cache())
        assert sum(entry.file is not None for entry in entries) == 50
        assert len(strict.requests()) < 10


@pytest.mark.parametrize("count", [0, pytest.param(1001, marks=pytest.mark.slow)])
def test_bucket_listing_matches_s3fs(bucket, count):
    names = ["a b+c.mp4", "猫 & <it>.txt", "100%25.mp4", "sub/x.mp4", *map(str, range(count))]
    map_small_requests(lambda name: Storage(bucket).write(name, name.encode()), names)
    theirs = fsspec.filesystem("s3", skip_instance_cache=True).find(bucket, detail=True)
    expected = {f"s3://{path}": (info["size"], info["ETag"]) for path, info in theirs.items()}
    assert {file.url: (file.size, file.stamp) for _, file in tree(bucket)} == expected
    assert dict(children(bucket)).keys() == set(names) - {"sub/x.mp4"}
