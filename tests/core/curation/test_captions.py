"""Captions from an endpoint."""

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
def raw(tmp_path):
    film(
        tmp_path / "raw/a.mp4", np.pad(np.concatenate([shot(1), shot(2), shot(3, 4)]), ((0, 0), (8, 8), (0, 0), (0, 0)))
    )
    film(tmp_path / "raw/b.mp4", shot(4))
    (tmp_path / "raw/b.txt").write_text("given")
    return tmp_path / "raw"


@pytest.fixture
def _no_waits():
    with mock.patch("tenacity.nap.time"), mock.patch("openai._base_client.time"):
        yield


def captions(out):
    return [(row["caption"], row["caption_by"]) for row in rows_of(out)]


def test_only_kept_clips_without_a_caption_get_one_from_their_own_frames_and_once(raw, tmp_path, monkeypatch):
    out = tmp_path / "out"
    monkeypatch.setenv("OPENAI_API_KEY", "hush")
    with endpoint(lambda frames: "The video shows a pan.") as server:
        options = {"captioner": server.url, "caption_instruction": "Say what you see.", "caption_frames": 3}
        assert curate(raw, out, **options).captioned == 2
        assert captions(out) == [("A pan.", "model:seer")] * 2 + [("", ""), ("given", "input")]
        assert {(each["model"], each["text"], each["key"]) for each in server.asked} == {
            ("seer", "Say what you see.", "Bearer hush")
        }
        for seed in (1, 2):
            assert (
                min(np.abs(np.stack(each["frames"]) - shot(seed)[4::8].astype(int)).mean() for each in server.asked) < 6
            )
        assert curate(raw, out, **options).decoded == 0
        assert len(server.asked) == 2

        edit(out, 0, caption="mine")
        edit(out, 2, keep="true")
        assert curate(raw, out, **options, recaption=True).captioned == 2
    assert [by for _, by in captions(out)] == ["user", "model:seer", "model:seer", "model:seer"]
    curate(raw, out)
    assert [text for text, _ in captions(out)] == ["mine", "A pan.", "A pan.", "given"]
    assert not [path for path in out.rglob("*") if path.is_file() and b"hush" in path.read_bytes()]


@pytest.mark.usefixtures("_no_waits")
@pytest.mark.parametrize("fault", [503, 400, ""])
def test_a_failing_endpoint_costs_only_its_clips_until_the_next_run(raw, tmp_path, fault, monkeypatch):
    out = tmp_path / "out"

    def answer(frames):
        return fault if np.abs(frames[0] - shot(1)[3].astype(int)).mean() < 10 else "fine"

    monkeypatch.setenv("OPENAI_API_KEY", "hush")
    with endpoint(answer) as server:
        with pytest.raises(WorkError, match="1 clips failed") as failure:
            curate(raw, out, captioner=server.url)
        assert "hush" not in str(failure.value) + (tmp_path / "out/clips.csv").read_text()
        assert [row["reason"] for row in rows_of(out)] == ["failed", "", "too_short", ""]
        server.answer = lambda frames: "mended"
        summary = curate(raw, out, captioner=server.url)
    assert summary.captioned == 1
    assert summary.edited == 0
    assert [text for text, _ in captions(out)][:2] == ["mended", "fine"]
    assert curate(raw, out, captioner=server.url).kept == 3  # though it is down now


def test_a_wrong_key_or_an_unclear_model_is_refused_with_its_remedy(raw, tmp_path):
    with endpoint(lambda frames: 401) as server:
        with pytest.raises(RequestError, match="Set OPENAI_API_KEY"):
            curate(raw, tmp_path / "out", captioner=server.url)
        assert len(rows_of(tmp_path / "out")) == 4
        server.models = ["one", "two"]
        with pytest.raises(RequestError, match=r"one, two\. Name one with --captioner-model"):
            curate(raw, tmp_path / "out", captioner=server.url)


def test_a_model_that_refuses_the_older_parameters_is_asked_without_them(raw, tmp_path):
    with endpoint() as server:
        server.unsupported = ["max_tokens", "temperature"]
        assert curate(raw, tmp_path / "out", captioner=server.url, caption_tokens=77).captioned == 2
    assert [each["max_completion_tokens"] for each in server.asked] == [77, 77]


def test_a_refusal_to_serve_shows_the_servers_own_words_without_the_key(raw, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "hush")
    with endpoint(lambda frames: 403) as server, pytest.raises(RequestError, match=r"403: .*no, Bearer \.\.\."):
        curate(raw, tmp_path / "out", captioner=server.url)


def test_what_is_saved_while_captions_are_written_is_kept(raw, tmp_path):
    def answer(frames):
        edit(tmp_path / "out", 0, caption="meanwhile")
        return "ours"

    with endpoint(answer) as server:
        curate(raw, tmp_path / "out", captioner=server.url, stages="bars")
    assert captions(tmp_path / "out")[0] == ("meanwhile", "user")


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
def test_a_clip_that_the_captioner_declines_is_dropped_until_it_answers(tmp_path, answer):
    film(tmp_path / "in/a.mp4", shot(1))
    with endpoint(lambda frames: answer) as server:
        summary = curate(tmp_path / "in", tmp_path / "out", captioner=server.url)
        assert summary.kept == 0
        assert summary.captioned == 0
        assert summary.reasons == {"no_caption": 1}
        server.answer = lambda frames: "A pan."
        assert curate(tmp_path / "in", tmp_path / "out", captioner=server.url).kept == 1


def test_a_declined_clip_is_kept_once_the_user_has_written_its_caption(tmp_path):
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
def test_reasoning_in_a_field_of_its_own_is_left_out(tmp_path, message):
    film(tmp_path / "in/a.mp4", shot(1))
    with endpoint(lambda frames: {"message": message}) as server:
        curate(tmp_path / "in", tmp_path / "out", captioner=server.url)
    assert captions(tmp_path / "out") == [("A pan.", "model:seer")]


def test_a_photo_is_not_asked_about_as_a_video(tmp_path):
    film(tmp_path / "in/a.mp4", shot(1))
    Image.fromarray(shot(2)[0]).save(tmp_path / "in/b.png")
    with endpoint() as server:
        curate(tmp_path / "in", tmp_path / "out", captioner=server.url)
    asked = {len(each["frames"]): each["text"] for each in server.asked}
    assert "camera's movement" in asked[4]
    assert "photo" in asked[1]
    assert "movement" not in asked[1]


def test_only_the_bad_replies_that_an_earlier_release_stored_are_asked_for_again(tmp_path):
    stored = ["A good pan.", "Colours first. </think> A slow pan.", "I cannot see any image.", "A person is stan"]
    film(tmp_path / "in/a.mp4", *(shot(seed, 16) for seed in range(4)))
    curate(tmp_path / "in", tmp_path / "out")
    folder = CurationFolder(str(tmp_path / "out"))
    (digest,) = folder.record().digests.values()
    asked = {"model": "seer", "instruction": CaptionSettings().caption_instruction, "frames": 4, "tokens": 200}
    for second, reply in enumerate(stored):
        clip = {"range": (1000 * second, 1000 * (second + 1)), "crop": None}
        folder.write(Annotation(digest, "caption", asked | clip), reply)
    with endpoint(lambda frames: "A new pan") as server:
        for _ in range(2):
            curate(tmp_path / "in", tmp_path / "out", captioner=server.url)
    assert [text for text, _ in captions(tmp_path / "out")] == ["A good pan.", "A slow pan.", "A new pan", "A new pan"]
    assert len(server.asked) == 2


def test_preprocess_leaves_out_the_bad_replies_in_a_table_of_an_earlier_release(tmp_path):
    film(tmp_path / "in/a.mp4", *(shot(seed, 16) for seed in range(3)))
    curate(tmp_path / "in", tmp_path / "out")
    for number, reply in enumerate(["A good pan.", "Colours first. </think> A slow pan.", "I cannot see any image."]):
        edit(tmp_path / "out", number, caption=reply, caption_by="model:seer")
    samples = screened(tmp_path / "out/clips.csv", tmp_path / "data", max_width=48).screened.samples
    assert [each.caption for each in samples] == ["A good pan."]
