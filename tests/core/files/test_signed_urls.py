"""Tests that URLs with passwords or signatures in a table are fetched, and their secrets never stored or shown."""

import base64
import errno
import shutil
import traceback
from urllib.parse import parse_qs, urlsplit

import pytest

from fastvideo_core.errors import RequestError
from fastvideo_core.files.backoff import errors_redacted, with_backoff
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.fetch import read_bytes
from fastvideo_core.files.listing import stat
from fastvideo_core.inputs.detect import read_entries
from fastvideo_core.inputs.settings import SourceSettings
from tests.core.inputs.inputs import read, write
from tests.support.datasets import NOTHING, build, raw_rows
from tests.support.media import sidecar_folder
from tests.support.web import serve

CREDENTIALS = "Basic " + base64.b64encode("me:hunter2/é".encode()).decode()


def url_with_password(server):
    return server.url.replace("://", "://me:hunter2%2F%C3%A9@")


def require_password(request, path):
    return None if request.headers["Authorization"] == CREDENTIALS else "forbidden"


def redirecting_to(url):
    """Return a server hook that redirects requests for moved.mp4 to `url`."""

    def answer(request, path):
        if path.name == "moved.mp4":
            request.send(302, b"", {"Location": url})
            raise ConnectionAbortedError  # so that the server adds no second answer

    return answer


def test_secrets_are_not_stored_in_the_dataset_or_the_cache(tmp_path):
    with serve(sidecar_folder(tmp_path / "web", 1), before=require_password) as server:
        url = url_with_password(server)
        rows = [f"{url}/0.mp4?jwt=hunter2#hunter2", f"{url}/gone.mp4?x=hunter2", "cdn.example/a.mp4?code=hunter2"]
        write(tmp_path, {"t.csv": "path,text,page\n" + "".join(f"{row},a kite,{rows[0]}\n" for row in rows)})
        summary = build(tmp_path / "t.csv", tmp_path / "out/data", cache_dir=tmp_path / "out/cache", keep_columns="all")
    assert summary["rows"] == 1
    assert "hunter2" not in str(summary)
    assert "hunter2" not in str(raw_rows(tmp_path / "out/data"))
    assert [path for path in (tmp_path / "out").rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()] == []


def test_urls_differing_only_in_query_are_separate_samples_reused_after_a_new_signature(tmp_path):
    def serve_clip_from_query(request, path):
        number = parse_qs(urlsplit(request.path).query)["clip"][0]
        if path.name == "get":
            request.send_file(path.with_name(f"{number}.mp4"))
            raise ConnectionAbortedError  # so that the server adds no second answer

    def build_with_signature(signature):
        rows = "".join(f"{server.url}/get?clip={number}&s={signature},a kite\n" for number in range(2))
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        return build(write(tmp_path, {"t.csv": f"path,text\n{rows}"}) / "t.csv", out, cache_dir=tmp_path / "cache")

    out = tmp_path / "out"
    with serve(sidecar_folder(tmp_path / "web", 2), before=serve_clip_from_query) as server:
        assert build_with_signature("first")["encoded"]["vae"] == 2
        second_build = build_with_signature("second")
    assert second_build["reused"] == 2
    assert second_build["encoded"] == NOTHING


def test_query_is_sent_to_the_server_unchanged(tmp_path):
    requested_paths = set()
    with serve(
        write(tmp_path, {"a.mp4": "clip"}), before=lambda request, _: requested_paths.add(request.path)
    ) as server:
        read_bytes(stat(f"{server.url}/a.mp4?s=a%2Fb%7E%3D#part"), Cache())
    assert requested_paths == {"/a.mp4?s=a%2Fb%7E%3D"}


def test_password_is_not_sent_after_a_redirect_to_another_server(tmp_path):
    sent = set()
    write(tmp_path, {"a.mp4": "clip"})
    with (
        serve(tmp_path, before=lambda request, _: sent.add(request.headers["Authorization"])) as other,
        serve(tmp_path, before=redirecting_to(f"{other.url}/a.mp4")) as server,
    ):
        assert read_bytes(stat(f"{url_with_password(server)}/moved.mp4"), Cache()) == b"clip"
    assert sent == {None}


def test_password_is_sent_after_a_redirect_on_the_same_server(tmp_path):
    def answer(request, path):
        return require_password(request, path) or redirecting_to("/a.mp4")(request, path)

    with serve(write(tmp_path, {"a.mp4": "clip"}), before=answer) as server:
        assert read_bytes(stat(f"{url_with_password(server)}/moved.mp4"), Cache()) == b"clip"


def test_traceback_of_an_expired_url_does_not_contain_the_signature(tmp_path):
    faults = []
    signature = "hunter2"
    with serve(write(tmp_path, {"a.mp4": "clip"}), before=lambda *_: faults and "forbidden") as server:
        file = stat(f"{server.url}/a.mp4?s={signature}")
        faults.append(True)
        with pytest.raises(OSError, match="403") as failure:
            read_bytes(file, Cache())
    assert signature not in "".join(traceback.format_exception(failure.value))


def test_remote_table_can_have_signed_relative_paths(tmp_path):
    write(tmp_path, {"a.mp4": "clip", "t.csv": "path,text\na.mp4?s=hunter2,a kite"})
    with serve(tmp_path) as server:
        assert read(f"{server.url}/t.csv") == [(f"{server.url}/a.mp4", ("a kite",), b"clip")]


def test_missing_header_error_does_not_quote_a_secret(tmp_path):
    write(tmp_path, {"t.csv": "https://host.invalid/a.mp4?s=hunter2,a kite"})
    with pytest.raises(RequestError, match="no header") as refusal:
        read_entries(SourceSettings(input=tmp_path / "t.csv"), Cache())
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("number", [errno.EACCES, errno.ENOSPC])
def test_permanent_error_that_quotes_a_signed_url_is_not_retried(number):
    attempts = []

    def transfer():
        attempts.append(number)
        with errors_redacted():
            raise OSError(number, "refused https://a.example/a.mp4?signature=hunter2")

    with pytest.raises(OSError, match="refused") as error:
        with_backoff(transfer)()
    assert "hunter2" not in str(error.value)
    assert attempts == [number]
