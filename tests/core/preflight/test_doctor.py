"""Tests of the storage and machine checks of `fvflow doctor`."""

import shutil

import pytest

from fastvideo_core.errors import FvflowError
from fastvideo_core.files.cache import Cache
from fastvideo_core.preflight import machine_checks as machine
from fastvideo_core.preflight.machine_checks import check_collective, check_store
from tests.support.strict_s3 import strict as strict


@pytest.mark.parametrize(
    ("rules", "told"),
    [({"if_none_match": "ignored"}, "ignores conditional writes"), ({"read_only": True}, "Cannot write")],
)
def test_store_check_fails_without_write_access_or_conditional_writes(strict, rules, told):
    strict.enforce(only_prefix=True)
    assert "conditional writes hold" in check_store(strict.url)
    strict.enforce(**rules)
    with pytest.raises(FvflowError, match=told):
        check_store(strict.url)


def test_store_check_does_not_create_a_missing_folder(tmp_path):
    assert "free" in check_store(str(tmp_path / "a/b"))
    assert not list(tmp_path.iterdir())


def test_disk_check_fails_only_for_an_unwritable_cache(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FvflowError, match="Set --cache-dir"):
        machine.check_disks(Cache(str(tmp_path / "file/cache")))
    assert str(tmp_path / "cache") in machine.check_disks(Cache(str(tmp_path / "cache")))


def test_docker_default_shared_memory_fails_only_with_several_gpus(monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=64 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "64.0 MiB" in machine.check_shared_memory(gpus=1)
    with pytest.raises(FvflowError, match="--shm-size"):
        machine.check_shared_memory(gpus=2)


@pytest.mark.slow
def test_collective_check_reports_why_ranks_cannot_connect(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no-such-link")
    with pytest.raises(FvflowError, match=r"across 2 ranks failed.*no-such-link"):
        check_collective(gpus=0)
