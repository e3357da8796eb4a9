"""Tests of scratch folders: a later command removes those of dead processes and nothing else."""

import os
import signal
import socket
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from fastvideo_core.process import scratch
from fastvideo_core.process.scratch import ScratchFolder, remove_abandoned_folders
from flows.cli import main
from tasks.runtime.processes import python_child

KILLED_OWNER_SCRIPT = """
import os, signal, sys
from fastvideo_core.process.scratch import ScratchFolder

with ScratchFolder(sys.argv[1]) as folder:
    (folder / "clip.mp4").write_bytes(b"frames")
    print(folder, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def temp_root(tmp_path, monkeypatch):
    """Replace the system's temporary directory."""
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(scratch, "SHORT_PARENT", str(folder))
    return folder


@pytest.fixture
def abandoned(temp_root):
    """Return the scratch folder of a process that was killed with SIGKILL."""
    owner = subprocess.run(
        [sys.executable, "-c", KILLED_OWNER_SCRIPT, temp_root], capture_output=True, text=True, check=False
    )
    assert owner.returncode == -signal.SIGKILL, owner.stderr
    folder = Path(owner.stdout.strip())
    assert (folder / "clip.mp4").exists()
    return folder


def test_cli_command_removes_the_folder_of_a_killed_process(abandoned, tmp_path):
    main(["status", str(tmp_path / "nothing")])
    assert not abandoned.exists()


def test_creating_a_scratch_folder_removes_the_folder_of_a_killed_process(abandoned):
    with ScratchFolder():
        assert not abandoned.exists()


def test_folder_of_a_live_process_is_kept(temp_root):
    with ScratchFolder() as folder:
        remove_abandoned_folders()
        assert folder.exists()


def test_folder_is_kept_while_a_child_process_holds_its_lock(temp_root, tmp_path):
    owner = ScratchFolder()
    with owner as folder, python_child(["-c", "input()"], os.environ, tmp_path / "log", pass_fds=[owner.lock]):
        with open(os.devnull) as other_file:
            os.dup2(other_file.fileno(), owner.lock)  # closes the owner's copy, as its death would
        remove_abandoned_folders()
        assert folder.exists()


def test_user_folder_with_an_fvflow_prefix_is_kept(temp_root):
    (temp_root / "fvflow-results").mkdir()
    remove_abandoned_folders()
    assert (temp_root / "fvflow-results").exists()


def test_folder_of_another_user_is_kept(abandoned, monkeypatch):
    another_user = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: another_user)
    remove_abandoned_folders()
    assert (abandoned / "clip.mp4").exists()


def test_folder_of_another_host_is_kept(abandoned, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "another-node")
    remove_abandoned_folders()
    assert (abandoned / "clip.mp4").exists()


def test_cleanup_does_not_follow_symlinks(abandoned, tmp_path):
    moved = abandoned.rename(tmp_path / "kept")
    abandoned.symlink_to(moved)
    remove_abandoned_folders()
    assert (moved / "clip.mp4").exists()


def test_scratch_folder_is_private_to_its_user(temp_root):
    with ScratchFolder() as folder:
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
