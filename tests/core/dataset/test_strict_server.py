"""Tests that the strict S3 test server enforces its rules. Otherwise the tests that rely on it could not fail."""

import fsspec
import pytest

from fastvideo_core.files.locations import filesystem
from tests.support.strict_s3 import strict as strict

MIB = 1 << 20


@pytest.fixture
def plain_client():
    """Return an s3fs client without the project's settings."""
    return fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)


def test_equal_parts_rule_rejects_a_plain_client_but_accepts_ours(strict, plain_client):
    def stream(fs):
        with fs.open(f"{strict.url}/file", "wb", block_size=5 * MIB) as file:
            for size in (6, 7, 8):
                file.write(bytes(size * MIB))

    strict.enforce(equal_parts=True)
    with pytest.raises(OSError, match="same length"):
        stream(plain_client)
    stream(filesystem(strict.url)[0])
    assert plain_client.size(f"{strict.url}/file") == 21 * MIB


def test_prefix_policy_denies_everything_outside_the_prefix(strict, plain_client):
    strict.enforce(only_prefix=True)
    plain_client.pipe_file(f"{strict.url}/a/file", b"x")
    assert plain_client.ls(f"{strict.url}/a") == [f"{strict.name}/team/a/file"]
    for operation in ("head_bucket", "get_bucket_location", "create_bucket", "list_objects_v2"):
        with pytest.raises(PermissionError):
            plain_client.call_s3(operation, Bucket=strict.name)
    with pytest.raises(PermissionError):
        plain_client.call_s3("list_buckets")
    with pytest.raises(PermissionError):
        plain_client.pipe_file(f"{strict.name}/other", b"x")
    plain_client.rm(f"{strict.url}/a/file")


def test_server_can_ignore_or_refuse_conditional_writes(strict, plain_client):
    key = f"{strict.url}/file"
    plain_client.pipe_file(key, b"first")
    strict.enforce(if_none_match="unimplemented")
    with pytest.raises(OSError, match="not implemented"):
        plain_client.pipe_file(key, b"second", mode="create")
    strict.enforce(if_none_match="ignored")
    plain_client.pipe_file(key, b"third", mode="create")
    assert plain_client.cat_file(key) == b"third"


@pytest.mark.parametrize("method", ["PUT", "GET"])
def test_server_breaks_a_transfer_the_requested_number_of_times(strict, plain_client, method):
    strict.break_transfers(method, "file", times=1)
    plain_client.pipe_file(f"{strict.url}/file", bytes(MIB))
    assert plain_client.cat_file(f"{strict.url}/file") == bytes(MIB)
    assert strict.refused("broken") == [f"{method} team/file"]
