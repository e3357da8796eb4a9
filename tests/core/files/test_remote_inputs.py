"""Tests inputs from HTTP, S3, the Hugging Face Hub and archives, and the download cache."""

import os
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.fetch import local_copy_of
from fastvideo_core.files.file import cached_copy
from fastvideo_core.files.listing import stat
from fastvideo_core.files.locations import absolute, filesystem
from tests.support.datasets import NOTHING, assert_same_rows, build, forecast_of, verdicts_of
from tests.support.media import sidecar_folder, write_sample
from tests.support.web import serve


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Return a folder with clips, a table, archives of both, and the dataset built from the local files."""
    root = tmp_path_factory.mktemp("site")
    folder = sidecar_folder(root / "set", 1)
    write_sample(folder, "猫 #1.mp4", "a cat")
    (folder / "t.csv").write_text("path,text\n0.mp4,clip number 0\n猫 #1.mp4,a cat")
    for kind in ("zip", "tar", "gztar"):
        shutil.make_archive(str(root / "set"), kind, folder)
    build(folder, root / "expected")
    return root


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("name", ["set/t.csv", "set.zip", "set.tar", "set.tar.gz"])
def test_http_input_gives_the_same_rows_as_local_files(site, tmp_path, name, ranges):
    with serve(site, ranges=ranges) as server:
        build(f"{server.url}/{name}", tmp_path / "out")
    assert_same_rows(tmp_path / "out", site / "expected")


def test_a_clip_is_read_from_a_server_that_does_not_say_its_size(site, tmp_path):
    def omit_content_length(request, path):
        send_header = request.send_header
        request.send_header = lambda name, value: name == "Content-Length" or send_header(name, value)

    with serve(site, ranges=False, before=omit_content_length) as server:
        summary = build(f"{server.url}/set/0.mp4", tmp_path / "out")
    assert summary["rows"] == 1


def test_s3_input_gives_the_same_rows_as_local_files(site, tmp_path, bucket):
    fs, path = filesystem(bucket)
    fs.put(f"{site}/set/", path, recursive=True)
    build(bucket, tmp_path / "out")
    assert_same_rows(tmp_path / "out", site / "expected")


@pytest.mark.slow
def test_hub_dataset_gives_the_same_rows_as_local_files(site, tmp_path):
    """The build runs in a subprocess, because the Hub client reads its endpoint at import time."""
    with serve(site / "set", hub=True) as hub:
        program = "import sys; from tests.support.datasets import build; build('hf://datasets/owner/name', sys.argv[1])"
        env = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}
        subprocess.run(
            [sys.executable, "-c", program, tmp_path / "out"], env=env, cwd=Path(__file__).parents[3], check=True
        )
    assert_same_rows(tmp_path / "out", site / "expected")


def test_planning_reads_only_headers_and_building_downloads_each_clip_once(tmp_path):
    clip = write_sample(tmp_path / "web", "a.mp4", "a", count=400, height=128, width=128)

    # Pad the clip with a 2 MiB `free` box, so that its header is a small share of the file.
    clip.write_bytes(clip.read_bytes() + (2**21).to_bytes(4) + b"free" + bytes(2**21 - 8))
    (tmp_path / "web/t.csv").write_text("path,text\na.mp4,a")

    def fraction_downloaded():
        """Return the share of the clip that was served since the last call."""
        served = sum(size for name, size in server.served if name == "a.mp4")
        server.served.clear()
        return served / clip.stat().st_size

    with serve(tmp_path / "web") as server:
        forecast_of(f"{server.url}/t.csv", tmp_path / "out")
        assert fraction_downloaded() < 0.25
        build(f"{server.url}/t.csv", tmp_path / "out")
        assert fraction_downloaded() == pytest.approx(1, abs=0.01)
        # Another machine, with an empty cache, learns from the dataset that the clip is unchanged.
        assert build(f"{server.url}/t.csv", tmp_path / "out", cache_dir=tmp_path / "other")["encoded"] == NOTHING
        assert fraction_downloaded() < 0.001


def test_forbidden_url_counts_against_max_failed_and_its_signature_is_not_stored(tmp_path):
    folder = sidecar_folder(tmp_path / "web", 2)
    with serve(folder, before=lambda _, path: path.name == "1.mp4" and "forbidden") as server:
        rows = "".join(f"{server.url}/{number}.mp4?sig=hunter2,clip {number}\n" for number in range(3))
        (tmp_path / "t.csv").write_text(f"path,text\n{rows}")
        summary = build(tmp_path / "t.csv", tmp_path / "out", max_failed=1, judged=True)
        assert summary["written"] == 1
        assert summary["failed"] == 1
        assert summary["rejections"] == {"missing": 1}
        with pytest.raises(WorkError, match=r"1 sample failed.*403"):
            build(tmp_path / "t.csv", tmp_path / "out", judged=True)
    assert not any(b"hunter2" in path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())


def test_download_is_retried_until_complete_and_then_cached(tmp_path):
    (tmp_path / "a.bin").write_bytes(b"x" * 100_000)
    faults = []
    with serve(tmp_path, before=lambda *_: faults.pop() if faults else None) as server:
        file = stat(f"{server.url}/a.bin")
        cache = Cache(str(tmp_path / "cache"))

        # The download succeeds after two faults.
        faults += ["cut", "unavailable"]
        assert cached_copy(file, cache).read_bytes() == b"x" * 100_000
        assert not faults

        # The second call is served from the cache.
        server.served.clear()
        cached_copy(file, cache)
        assert server.served == []

        # A changed file is downloaded again.
        (tmp_path / "a.bin").write_bytes(b"y" * 100_000)
        assert cached_copy(stat(file.url), cache).read_bytes() == b"y" * 100_000


def test_interrupted_download_is_not_cached(tmp_path):
    def interrupted(path):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    cache = Cache(str(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        cache.get_or_create("a.bin", interrupted)
    assert cache.get_or_create("a.bin", lambda path: path.write_bytes(b"whole")).read_bytes() == b"whole"


def test_archive_extraction_stays_inside_the_cache_and_rejects_a_zip_bomb_member(tmp_path):
    folder = sidecar_folder(tmp_path / "set", 1)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("0.mp4", "0.txt"):
            archive.write(folder / name, name)
        for name in ("../x", "../../../../x", f"{tmp_path}/x", "..\\..\\..\\..\\x"):
            archive.writestr(name, b"x")
        archive.writestr("bomb.mp4", bytes(70 << 20))
    verdicts = verdicts_of(tmp_path / "a.zip", tmp_path / "out", cache_dir=tmp_path / "cache")
    assert {name: line["reason"] for name, line in verdicts.items()} == {"0.mp4": "ok", "bomb.mp4": "archive_limit"}
    assert all("files" in path.relative_to(tmp_path / "cache/archives").parts for path in tmp_path.rglob("x"))
    assert not list(tmp_path.rglob("bomb.mp4"))


def test_corrupt_cache_database_does_not_fail_the_run(tmp_path):
    (tmp_path / "facts.sqlite").write_bytes(b"not a database" * 100)
    assert (
        verdicts_of(sidecar_folder(tmp_path / "in", 1), tmp_path / "out", cache_dir=tmp_path)["0.mp4"]["verdict"]
        == "keep"
    )


@pytest.mark.parametrize(
    "url", ["https://me:hunter2@host/a.zip", "s3://key:hunter2@bucket/a", "https://host/a.zip?X-Amz-Signature=hunter2"]
)
def test_location_with_a_credential_is_rejected_without_echoing_the_secret(url):
    with pytest.raises(RequestError, match="credential") as refusal:
        absolute(url)
    assert "hunter2" not in str(refusal.value)


def test_repeated_frame_of_a_remote_image_sequence_is_kept(tmp_path):
    (tmp_path / "a.png").write_bytes(b"A")
    (tmp_path / "b.png").write_bytes(b"B")
    with serve(tmp_path) as server:
        first, second = (stat(f"{server.url}/{name}") for name in ("a.png", "b.png"))
        with local_copy_of(replace(first, pictures=(first, first, second)), Cache()) as copy:
            assert [Path(picture.url).read_bytes() for picture in copy.pictures] == [b"A", b"A", b"B"]
