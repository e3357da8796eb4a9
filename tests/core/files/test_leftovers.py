"""Tests the cleanup of partial files, the cache's permissions, and that the user's files are never deleted."""

import os
import stat
import subprocess
import sys

import pytest

from fastvideo_core.dataset.cleanup import collect_garbage
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.storage import Storage
from tests.core.inputs.inputs import write
from tests.support.datasets import build_prompts

KILLED_WHILE_WRITING = """
import os, sys
from fastvideo_core.files.storage import Storage
with Storage(sys.argv[1]).writing("video.mp4") as path:
    path.write_bytes(b"half")
    os._exit(0)
"""


def test_next_write_removes_the_partial_file_of_a_killed_writer(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, tmp_path], check=True)
    assert len(os.listdir(tmp_path)) == 1
    Storage(str(tmp_path)).write("other", b"whole")
    assert os.listdir(tmp_path) == ["other"]


def test_partial_file_of_a_running_writer_is_kept(tmp_path):
    with Storage(str(tmp_path)).writing("first") as path:
        path.write_bytes(b"whole")
        Storage(str(tmp_path)).write("second", b"")
    assert (tmp_path / "first").read_bytes() == b"whole"


def test_cleanup_removes_only_old_partial_files_that_match_our_naming(tmp_path):
    old = ".0123456789abcdef.partial"
    recent = ".fedcba9876543210.partial"
    users = ".notes.partial"
    write(tmp_path, dict.fromkeys([old, recent, users], "half"))
    for name in (old, users):
        os.utime(tmp_path / name, (0, 0))
    Storage(str(tmp_path)).write("other", b"")
    assert set(os.listdir(tmp_path)) == {recent, users, "other"}


def test_cache_removes_an_interrupted_download(tmp_path):
    write(tmp_path, {"downloads/.a.mp4.partial": "half", "downloads/.a.mp4.lock": ""})
    Cache(str(tmp_path)).get_or_create("downloads/b.mp4", lambda path: path.write_bytes(b"whole"))
    assert not (tmp_path / "downloads/.a.mp4.partial").exists()


@pytest.mark.parametrize("name", ["downloads", "facts.sqlite"])
def test_cache_is_private_even_in_a_world_readable_folder(tmp_path, name):
    tmp_path.chmod(0o755)
    cache = Cache(str(tmp_path))
    cache.get_or_create("downloads/a.mp4", lambda path: path.write_bytes(b"private"))
    cache.remember({"captions": "private"})
    assert (tmp_path / name).stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO) == 0


def test_update_and_forced_gc_keep_all_user_files(tmp_path):
    out = tmp_path / "out"
    build_prompts(tmp_path, out, "first", count=1)
    (shard,) = (out / "combined_parquet_dataset").iterdir()
    names = ["report.html", "combined_parquet_dataset/mine.parquet", f"_fvflow/retired/{shard.stem}.data.bak"]
    names += ["_fvflow/notes/mine.jsonl", "_fvflow/staged/receipts/mine.json", "_fvflow/staged/parts/mine.safetensors"]
    write(out, dict.fromkeys(names, "mine"))
    build_prompts(tmp_path, out, "second", count=1)
    assert collect_garbage(str(out), force=True).removed_files > 0
    assert [(out / name).read_text() for name in names] == ["mine"] * len(names)
