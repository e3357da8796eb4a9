"""Which temporary folders a later command removes."""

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

KILLED = """
import os, signal, sys
from fastvideo_core.process.scratch import ScratchFolder

with ScratchFolder(sys.argv[1]) as folder:
    (folder / "clip.mp4").write_bytes(b"frames")
    print(folder, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """Stands for the machine's temporary folders."""
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(scratch, "SHORT_PARENT", str(folder))
    return folder


@pytest.fixture
def abandoned(temporary):
    owner = subprocess.run([sys.executable, "-c", KILLED, temporary], capture_output=True, text=True, check=False)
    assert owner.returncode == -signal.SIGKILL, owner.stderr
    folder = Path(owner.stdout.strip())
    assert (folder / "clip.mp4").exists()
    return folder


def test_a_later_command_removes_a_killed_owners_folder(abandoned, tmp_path):
    main(["status", str(tmp_path / "nothing")])
    assert not abandoned.exists()


def test_a_process_that_needs_a_folder_removes_a_killed_owners(abandoned):
    with ScratchFolder():
        assert not abandoned.exists()


def test_a_living_owners_folder_stays(temporary):
    with ScratchFolder() as folder:
        remove_abandoned_folders()
        assert folder.exists()


def test_a_folder_stays_while_a_child_has_its_lock(temporary, tmp_path):
    owner = ScratchFolder()
    with owner as folder, python_child(["-c", "input()"], os.environ, tmp_path / "log", pass_fds=[owner.lock]):
        with open(os.devnull) as other_file:
            os.dup2(other_file.fileno(), owner.lock)  # closes the owner's copy, as its death would
        remove_abandoned_folders()
        assert folder.exists()


def test_a_users_folder_with_a_name_like_ours_stays(temporary):
    (temporary / "fvflow-results").mkdir()
    remove_abandoned_folders()
    assert (temporary / "fvflow-results").exists()


def test_another_users_folder_stays(abandoned, monkeypatch):
    another_user = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: another_user)
    remove_abandoned_folders()
    assert (abandoned / "clip.mp4").exists()


def test_another_machines_folder_stays(abandoned, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "another-node")
    remove_abandoned_folders()
    assert (abandoned / "clip.mp4").exists()


def test_a_link_is_not_followed(abandoned, tmp_path):
    moved = abandoned.rename(tmp_path / "kept")
    abandoned.symlink_to(moved)
    remove_abandoned_folders()
    assert (moved / "clip.mp4").exists()


def test_only_its_user_can_open_a_folder(temporary):
    with ScratchFolder() as folder:
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
