"""Captions from an endpoint."""

from unittest import mock

import numpy as np
import pytest

from fastvideo_core.curation.captioners import tidied
from fastvideo_core.errors import RequestError, WorkError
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
    with mock.patch("tenacity.nap.time"):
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
        assert (curate(raw, out, **options).decoded, len(server.asked)) == (0, 2)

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
    assert (summary.captioned, summary.edited, [text for text, _ in captions(out)][:2]) == (1, 0, ["mended", "fine"])
    assert curate(raw, out, captioner=server.url).kept == 3  # though it is down now


def test_a_wrong_key_or_an_unclear_model_is_refused_with_its_remedy(raw, tmp_path):
    with endpoint(lambda frames: 401) as server:
        with pytest.raises(RequestError, match="Set OPENAI_API_KEY"):
            curate(raw, tmp_path / "out", captioner=server.url)
        assert len(rows_of(tmp_path / "out")) == 4
        server.models = ["one", "two"]
        with pytest.raises(RequestError, match=r"one, two\. Name one with --captioner-model"):
            curate(raw, tmp_path / "out", captioner=server.url)


def test_what_is_saved_while_captions_are_written_is_kept(raw, tmp_path):
    def answer(frames):
        edit(tmp_path / "out", 0, caption="meanwhile")
        return "ours"

    with endpoint(answer) as server:
        curate(raw, tmp_path / "out", captioner=server.url, stages="bars")
    assert captions(tmp_path / "out")[0] == ("meanwhile", "user")


def test_an_answer_loses_its_thinking_and_an_unfinished_sentence():
    assert tidied("<think>hm</think> A cat\nat 3.5 m. It then", is_cut=True) == "A cat at 3.5 m."
    assert tidied("a cat that", is_cut=True) == "a cat that"
