"""Tests the handling of paths and URLs: redacting secrets, and rejecting Windows paths."""

import pytest

from fastvideo_core.errors import RequestError
from fastvideo_core.files.locations import absolute, redact, redact_url


@pytest.mark.parametrize(
    ("url", "written"),
    [
        ("https://host/a.mp4?anything=hunter2", "https://host/a.mp4"),
        ("HTTPS://host/a.mp4?hunter2", "HTTPS://host/a.mp4"),
        ("https://host/a.mp4#hunter2", "https://host/a.mp4"),
        ("https://hunter2@host/a.mp4", "https://host/a.mp4"),
        ("https://me:hun@ter2@host:8080/a.mp4", "https://host:8080/a.mp4"),
        ("https://host/my clip's.mp4?name=a b&code=hunter2", "https://host/my clip's.mp4"),
        ("s3://key:hun/ter2@bucket/a", "s3://bucket/a"),
        ("az://container/a.mp4?sv=hunter2", "az://container/a.mp4"),
    ],
)
def test_redact_url_removes_credentials_query_and_fragment(url, written):
    assert redact_url(url) == written


@pytest.mark.parametrize(
    "location",
    [
        "s3://bucket/take#1/clip-?.mp4",
        "hf://datasets/owner/name@main/a.mp4",
        "abfs://container@account/a",
        "http://host:8080/logo@2x.png",
        "/clips/watch?v=abc.mp4",
        "/a:2",
    ],
)
def test_special_characters_in_an_ordinary_location_are_preserved(location):
    assert absolute(location) == location


def test_redact_removes_secrets_from_every_url_in_a_message():
    message = "403, url='https://me:pw@a/x.mp4?jwt=1', then http://b/my clip.mp4?code=2 failed. Why?"
    assert redact(message) == "403, url='https://a/x.mp4', then http://b/my clip.mp4 failed. Why?"


@pytest.mark.parametrize("url", ["https://host/a.zip?auth=hunter2", "https://host/a.zip#hunter2"])
def test_url_with_a_query_or_fragment_is_rejected_without_echoing_the_secret(url):
    with pytest.raises(RequestError, match=r"^https://host/a\.zip was given with") as refusal:
        absolute(url)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("path", "remedy"),
    [
        (r"D:\loras\cat", "/mnt/d/loras/cat"),
        ("D:/loras/cat", "/mnt/d/loras/cat"),
        ("D:lorascat", "/mnt/d/lorascat"),  # as a shell passes on the first
        ("file:///C:/clips", "/mnt/c/clips"),
        (r"\\nas\share\clips", "Mount the share"),
        ("//nas/share/clips", "Mount the share"),
        (r".\output\cat", "./output/cat"),
        (r"/mnt/d/loras\cat", "/mnt/d/loras/cat"),
    ],
)
def test_windows_path_is_rejected_with_a_suggested_replacement(tmp_path, monkeypatch, path, remedy):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RequestError, match="is a Windows path") as refusal:
        absolute(path)
    assert remedy in str(refusal.value)


def test_existing_folder_named_like_a_windows_path_is_accepted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / r"D:\loras").mkdir()
    assert absolute(r"D:\loras/new") == rf"{tmp_path}/D:\loras/new"
