"""Tests that stored curations, students, videos and other models' datasets of each release are still reused."""

import json
import shutil
from pathlib import Path

import pytest

from fastvideo_core import compare_snapshots, curate_clips, generate_from_prompts, judge_student, open_dataset
from fastvideo_core.curation.clip import CuratedClip, TimeRange
from fastvideo_core.curation.folder import CurationFolder
from fastvideo_core.curation.previews import Previews
from fastvideo_core.dataset.status import dataset_status
from fastvideo_core.dataset.verify import verify_dataset
from fastvideo_core.errors import WorkError
from fastvideo_core.evaluation.command_settings import GenerationSettings
from fastvideo_core.evaluation.generation import plan_generation
from fastvideo_core.format_version import FORMAT_VERSION
from fastvideo_core.models.defaults import ENGLISH_NEGATIVE_PROMPT
from flows.settings import RerunSettings
from tests.released.recipes import CURATION, ENDS, JUDGING, LTX2, SAMPLING, STUDENT
from tests.support.datasets import NOTHING, assert_same_rows, build
from tests.support.footage import endpoint, rows_of
from tests.support.ltx2 import write_ltx2
from tests.support.published import write_published
from tests.support.training import column, metrics, slow, trained


@pytest.fixture(params=[*range(2, FORMAT_VERSION), slow(FORMAT_VERSION)], ids="format-{}".format, autouse=True)
def stored(request, tmp_path, monkeypatch):
    """Run each test inside a copy of the stored files of one released format."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(f"format-{request.param}-jobs"), tmp_path / "stored"))
    return request.param


def test_released_curation_keeps_its_captions_and_edits(stored):
    """A video of format 2 is scanned again, because that release mistook brief changes of the picture for cuts."""
    with endpoint() as server:
        summary = curate_clips(CURATION | {"captioner": server.url})
    assert summary.decoded == (1 if stored == 2 else 0)
    assert server.asked == []
    kept = [(row["caption"], row["keep"]) for row in rows_of("curated")]
    assert kept == [("my own words", "true"), ("a pan", "false"), ("a pan", "true")]
    assert dataset_status(str(Path("ranges").resolve())).verified_at
    assert build("curated/clips.csv", "ranges", max_width=48, keep_columns="motion")["encoded"] == NOTHING


def test_released_curation_has_previews_before_it_is_scanned_again():
    folder = CurationFolder("curated")
    (digest,) = set(folder.record().digests.values())
    assert Previews(folder).of(CuratedClip("a.mp4", digest, TimeRange(0, 1500))).startswith("data:image/webp")


def test_released_student_and_critic_resume_like_an_uninterrupted_run():
    resumed = trained("clips", Path("student").resolve(), **STUDENT, max_train_steps=4)
    assert json.loads(Path("student/summary.json").read_text())["resumed_from"] == 2
    for name in ("train_loss", "grad_norm", "student_grad_norm"):
        assert column(resumed, name) == pytest.approx(column(metrics(Path("longer-student").resolve()), name), rel=1e-3)


def test_released_videos_of_judge_compare_and_generate_are_reused():
    """The videos come from the tiny model, whose default scheduler and negative prompt have not changed."""
    with pytest.raises(WorkError, match="did not pass") as judged:
        judge_student(JUDGING)
    compared = compare_snapshots(SAMPLING | {"run": "lora"}).model_dump()
    assert [(each["generated"], each["reused"]) for each in (judged.value.summary, compared)] == [(0, 8), (0, 3)]
    (video,) = generate_from_prompts(SAMPLING | {"model_path": "lora/export-1", "output_dir": "videos"}).videos
    assert video.reused


@pytest.mark.parametrize(
    ("asked", "is_reused"),
    [
        ({"solver": "scheduler", "negative_prompt": ENGLISH_NEGATIVE_PROMPT}, True),
        ({"solver": "unipc", "flow_shift": 3}, False),
        ({"negative_prompt": "色调艳丽"}, False),
    ],
)
def test_a_stored_video_is_reused_only_for_the_settings_that_it_was_sampled_with(asked, is_reused):
    settings = GenerationSettings.parse(SAMPLING | {"model_path": "lora/export-1", "output_dir": "videos"} | asked)
    assert (plan_generation(settings).pending == []) == is_reused


def test_released_flf2v_rows_are_not_encoded_again(stored):
    write_published(Path("flf2v"), "2.1-flf2v")
    assert build("input", "ends", **ENDS)["encoded"] == NOTHING
    build("input", "fresh", **ENDS, encode_like="fastvideo" if stored == 2 else "makers")
    assert_same_rows(*(Path(name).resolve() for name in ("ends", "fresh")))


def test_rerun_of_a_released_ltx2_dataset_uses_the_models_default_negative_prompt():
    settings = RerunSettings.parse({"output_dir": "other-family"}).merge_with_stored()
    assert settings.negative_prompt is None


def test_released_ltx2_dataset_opens_and_matches_a_fresh_build():
    """Reuse is not checked: the seeded weights differ in their last bits between CPUs, and so do the content keys."""
    write_ltx2(Path("ltx2"))
    assert len(open_dataset("other-family")) == 1
    assert verify_dataset(str(Path("other-family").resolve())).problems == []
    build("input", "fresh", **LTX2)
    assert_same_rows(*(Path(name).resolve() for name in ("other-family", "fresh")), tolerance=1e-3)
