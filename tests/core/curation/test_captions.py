"""Tests captioning clips during curation, against a local mock of an OpenAI-compatible endpoint."""

from unittest import mock

import numpy as np
import pytest
from PIL import Image

from fastvideo_core.curation.folder import Annotation, CurationFolder
from fastvideo_core.curation.settings import CaptionSettings
from fastvideo_core.errors import RequestError, WorkError
from tests.support.datasets import screened
from tests.support.footage import curate, edit, endpoint, film, rows_of, shot


@pytest.fixture
def footage(tmp_path):
    """Return a folder with a.mp4 (two letterboxed shots and a too short one) and b.mp4, which has a caption."""
    film(
        tmp_path / "raw/a.mp4", np.pad(np.concatenate([shot(1), shot(2), shot(3, 4)]), ((0, 0), (8, 8), (0, 0), (0, 0)))
    )
    film(tmp_path / "raw/b.mp4", shot(4))
    (tmp_path / "raw/b.txt").write_text("given")
    return tmp_path / "raw"


@pytest.fixture
def _no_retry_delays():
    with mock.patch("tenacity.nap.time"), mock.patch("openai._base_client.time"):
        yield


def captions_and_authors(out):
    return [(row["caption"], row["caption_by"]) for row in rows_of(out)]


def test_captioning_then_rerunning_editing_and_recaptioning_a_table(footage, tmp_path, monkeypatch):
    out = tmp_path / "out"
    monkeypatch.setenv("OPENAI_API_KEY", "hush")
    with endpoint(lambda frames: "The video shows a pan.") as server:
        # Only the two kept clips that have no caption are captioned.
        options = {"captioner": server.url, "caption_instruction": "Say what you see.", "caption_frames": 3}
        assert curate(footage, out, **options).captioned == 2
        assert captions_and_authors(out) == [("A pan.", "model:seer")] * 2 + [("", ""), ("given", "input")]
        assert {(each["model"], each["text"], each["key"]) for each in server.asked} == {
            ("seer", "Say what you see.", "Bearer hush")
        }

        # Each request holds frames of its own shot, with the black bars cropped off.
        for seed in (1, 2):
            assert (
                min(np.abs(np.stack(each["frames"]) - shot(seed)[4::8].astype(int)).mean() for each in server.asked) < 6
            )

        # A second run sends no requests.
        assert curate(footage, out, **options).decoded == 0
        assert len(server.asked) == 2

        # Recaptioning replaces the input's caption, but not the user's.
        edit(out, 0, caption="mine")
        edit(out, 2, keep="true")
        assert curate(footage, out, **options, recaption=True).captioned == 2
    assert [by for _, by in captions_and_authors(out)] == ["user", "model:seer", "model:seer", "model:seer"]

    # A run without a captioner restores the input's caption and keeps the other captions.
    curate(footage, out)
    assert [text for text, _ in captions_and_authors(out)] == ["mine", "A pan.", "A pan.", "given"]

    # The API key is never written to disk.
    assert not [path for path in out.rglob("*") if path.is_file() and b"hush" in path.read_bytes()]


@pytest.mark.usefixtures("_no_retry_delays")
@pytest.mark.parametrize("fault", [503, 400, ""])
def test_endpoint_failure_affects_only_its_clip_and_is_retried_on_the_next_run(footage, tmp_path, fault, monkeypatch):
    out = tmp_path / "out"

    def answer(frames):
        return fault if np.abs(frames[0] - shot(1)[3].astype(int)).mean() < 10 else "fine"

    monkeypatch.setenv("OPENAI_API_KEY", "hush")
    with endpoint(answer) as server:
        with pytest.raises(WorkError, match="1 clips failed") as failure:
            curate(footage, out, captioner=server.url)
        assert "hush" not in str(failure.value) + (tmp_path / "out/clips.csv").read_text()
        assert [row["reason"] for row in rows_of(out)] == ["failed", "", "too_short", ""]
        server.answer = lambda frames: "mended"
        summary = curate(footage, out, captioner=server.url)
    assert summary.captioned == 1
    assert summary.edited == 0
    assert [text for text, _ in captions_and_authors(out)][:2] == ["mended", "fine"]
    assert curate(footage, out, captioner=server.url).kept == 3  # the endpoint is down, but every caption is cached


def test_bad_api_key_or_ambiguous_model_error_says_how_to_fix_it(footage, tmp_path):
    with endpoint(lambda frames: 401) as server:
        with pytest.raises(RequestError, match="Set OPENAI_API_KEY"):
            curate(footage, tmp_path / "out", captioner=server.url)
        assert len(rows_of(tmp_path / "out")) == 4
        server.models = ["one", "two"]
        with pytest.raises(RequestError, match=r"one, two\. Name one with --captioner-model"):
            curate(footage, tmp_path / "out", captioner=server.url)


def test_request_is_retried_without_parameters_that_the_model_rejects(footage, tmp_path):
    with endpoint() as server:
        server.unsupported = ["max_tokens", "temperature"]
        assert curate(footage, tmp_path / "out", captioner=server.url, caption_tokens=77).captioned == 2
    assert [each["max_completion_tokens"] for each in server.asked] == [77, 77]


def test_http_403_error_quotes_the_server_with_the_api_key_redacted(footage, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "hush")
    with endpoint(lambda frames: 403) as server, pytest.raises(RequestError, match=r"403: .*no, Bearer \.\.\."):
        curate(footage, tmp_path / "out", captioner=server.url)


def test_user_edit_saved_during_captioning_is_preserved(footage, tmp_path):
    def answer(frames):
        edit(tmp_path / "out", 0, caption="meanwhile")
        return "ours"

    with endpoint(answer) as server:
        curate(footage, tmp_path / "out", captioner=server.url, stages="bars")
    assert captions_and_authors(tmp_path / "out")[0] == ("meanwhile", "user")


def test_user_edit_saved_just_before_the_table_is_replaced_is_preserved(footage, tmp_path, monkeypatch):
    curate(footage, tmp_path / "out", stages="bars")
    write_record = CurationFolder.write_record

    def save_an_edit_first(folder, record):
        monkeypatch.setattr(CurationFolder, "write_record", write_record)
        edit(tmp_path / "out", 0, caption="at the last moment")
        write_record(folder, record)

    monkeypatch.setattr(CurationFolder, "write_record", save_an_edit_first)
    film(footage / "c.mp4", shot(4))
    curate(footage, tmp_path / "out", stages="bars")
    assert captions_and_authors(tmp_path / "out")[0] == ("at the last moment", "user")
    assert len(rows_of(tmp_path / "out")) == 3


@pytest.mark.parametrize(
    "answer",
    [
        "I'm sorry, but I can't describe these images.",
        {"message": {"content": None, "refusal": "Not this one."}},
        {"message": {"content": [{"type": "refusal", "refusal": "Not this one."}]}},
        {"message": {"content": "A person stands. Then"}, "finish_reason": "content_filter"},
    ],
    ids=["in words", "in its field", "in a part", "by a filter"],
)
def test_clip_refused_by_the_captioner_is_dropped_until_a_later_run_captions_it(tmp_path, answer):
    film(tmp_path / "in/a.mp4", shot(1))
    with endpoint(lambda frames: answer) as server:
        summary = curate(tmp_path / "in", tmp_path / "out", captioner=server.url)
        assert summary.kept == 0
        assert summary.captioned == 0
        assert summary.reasons == {"no_caption": 1}
        server.answer = lambda frames: "A pan."
        assert curate(tmp_path / "in", tmp_path / "out", captioner=server.url).kept == 1


def test_clip_refused_by_the_captioner_is_kept_once_the_user_captions_it(tmp_path):
    film(tmp_path / "in/a.mp4", shot(1))
    with endpoint(lambda frames: "I cannot help with that.") as server:
        curate(tmp_path / "in", tmp_path / "out", captioner=server.url)
        edit(tmp_path / "out", 0, caption="mine")
        assert curate(tmp_path / "in", tmp_path / "out", captioner=server.url).kept == 1


@pytest.mark.parametrize(
    "message",
    [
        {"content": "A pan.", "reasoning_content": "It is green."},
        {"content": [{"type": "thinking", "thinking": "It is green."}, {"type": "text", "text": "A pan."}]},
    ],
)
def test_separate_reasoning_field_is_excluded_from_the_caption(tmp_path, message):
    film(tmp_path / "in/a.mp4", shot(1))
    with endpoint(lambda frames: {"message": message}) as server:
        curate(tmp_path / "in", tmp_path / "out", captioner=server.url)
    assert captions_and_authors(tmp_path / "out") == [("A pan.", "model:seer")]


def test_photo_gets_a_caption_instruction_without_camera_movement(tmp_path):
    film(tmp_path / "in/a.mp4", shot(1))
    Image.fromarray(shot(2)[0]).save(tmp_path / "in/b.png")
    with endpoint() as server:
        curate(tmp_path / "in", tmp_path / "out", captioner=server.url)
    instruction_by_frame_count = {len(each["frames"]): each["text"] for each in server.asked}
    assert "camera's movement" in instruction_by_frame_count[4]
    assert "photo" in instruction_by_frame_count[1]
    assert "movement" not in instruction_by_frame_count[1]


def test_only_unusable_replies_cached_by_an_earlier_release_are_requested_again(tmp_path):
    stored = ["A good pan.", "Colours first. </think> A slow pan.", "I cannot see any image.", "A person is stan"]
    film(tmp_path / "in/a.mp4", *(shot(seed, 16) for seed in range(4)))
    curate(tmp_path / "in", tmp_path / "out")
    folder = CurationFolder(str(tmp_path / "out"))
    (digest,) = folder.record().digests.values()
    request_settings = {
        "model": "seer",
        "instruction": CaptionSettings().caption_instruction,
        "frames": 4,
        "tokens": 200,
    }

    # Cache one reply for each one-second clip: good, with reasoning, a refusal, and cut off.
    for second, reply in enumerate(stored):
        clip = {"range": (1000 * second, 1000 * (second + 1)), "crop": None}
        folder.write(Annotation(digest, "caption", request_settings | clip), reply)

    # Only the refusal and the cut-off reply are requested again, and only by the first run.
    with endpoint(lambda frames: "A new pan") as server:
        for _ in range(2):
            curate(tmp_path / "in", tmp_path / "out", captioner=server.url)
    assert [text for text, _ in captions_and_authors(tmp_path / "out")] == [
        "A good pan.",
        "A slow pan.",
        "A new pan",
        "A new pan",
    ]
    assert len(server.asked) == 2


def test_preprocess_skips_unusable_model_captions_in_a_table_from_an_earlier_release(tmp_path):
    film(tmp_path / "in/a.mp4", *(shot(seed, 16) for seed in range(3)))
    curate(tmp_path / "in", tmp_path / "out")
    for number, reply in enumerate(["A good pan.", "Colours first. </think> A slow pan.", "I cannot see any image."]):
        edit(tmp_path / "out", number, caption=reply, caption_by="model:seer")
    samples = screened(tmp_path / "out/clips.csv", tmp_path / "data", max_width=48).screened.samples
    assert [each.caption for each in samples] == ["A good pan."]


@pytest.mark.parametrize("end", ["", "500"])
def test_clip_whose_end_is_blank_or_beyond_the_video_is_captioned(tmp_path, end):
    film(tmp_path / "in/a.mp4", shot(1))
    curate(tmp_path / "in", tmp_path / "out")
    edit(tmp_path / "out", 0, end=end)
    with endpoint(lambda frames: "A view.") as server:
        assert curate(tmp_path / "in", tmp_path / "out", captioner=server.url).captioned == 1
    assert rows_of(tmp_path / "out")[0]["caption"] == "A view."
