"""The test server's rules bite, as seen by a plain client. Otherwise the tests that rely on them could not fail."""

import fsspec
import pytest

from fastvideo_core.files.locations import filesystem
from tests.support.strict_s3 import strict as strict

MIB = 1 << 20


@pytest.fixture
def plain():
    return fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)


def test_a_stream_of_uneven_writes_reaches_a_store_that_wants_equal_parts(strict, plain):
    def stream(fs):
        with fs.open(f"{strict.url}/file", "wb", block_size=5 * MIB) as file:
            for size in (6, 7, 8):
                file.write(bytes(size * MIB))

    strict.enforce(equal_parts=True)
    with pytest.raises(OSError, match="same length"):
        stream(plain)
    stream(filesystem(strict.url)[0])
    assert plain.size(f"{strict.url}/file") == 21 * MIB


def test_a_policy_for_one_prefix_denies_all_else(strict, plain):
    strict.enforce(only_prefix=True)
    plain.pipe_file(f"{strict.url}/a/file", b"x")
    assert plain.ls(f"{strict.url}/a") == [f"{strict.name}/team/a/file"]
    for operation in ("head_bucket", "get_bucket_location", "create_bucket", "list_objects_v2"):
        with pytest.raises(PermissionError):
            plain.call_s3(operation, Bucket=strict.name)
    with pytest.raises(PermissionError):
        plain.call_s3("list_buckets")
    with pytest.raises(PermissionError):
        plain.pipe_file(f"{strict.name}/other", b"x")
    plain.rm(f"{strict.url}/a/file")


def test_conditional_writes_can_be_ignored_or_unimplemented(strict, plain):
    key = f"{strict.url}/file"
    plain.pipe_file(key, b"first")
    strict.enforce(if_none_match="unimplemented")
    with pytest.raises(OSError, match="not implemented"):
        plain.pipe_file(key, b"second", mode="create")
    strict.enforce(if_none_match="ignored")
    plain.pipe_file(key, b"third", mode="create")
    assert plain.cat_file(key) == b"third"


@pytest.mark.parametrize("method", ["PUT", "GET"])
def test_a_transfer_breaks_as_often_as_asked(strict, plain, method):
    strict.break_transfers(method, "file", times=1)
    plain.pipe_file(f"{strict.url}/file", bytes(MIB))
    assert plain.cat_file(f"{strict.url}/file") == bytes(MIB)
    assert strict.refused("broken") == [f"{method} team/file"]
