"""Tests of `fvflow evaluate` on videos that exist, from the input to the page and the tables."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fastvideo_core import evaluate_videos
from fastvideo_core.errors import RequestError
from tests.support import vision
from tests.support.extensions import example, installed
from tests.support.media import sidecar_folder, solid, textured, write_video

WITHOUT_MODELS = ["motion", "smoothness", "flicker"]
WITH_MODELS = ["subject_consistency", "text_alignment", "diversity", "likeness", "distribution_distance", "copying"]


def rows_of(summary):
    with open(f"{summary.output_dir}/videos.csv", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def compared(tmp_path_factory, encoders):
    """Six clips, which are also the references, against their first frames held still."""
    root = tmp_path_factory.mktemp("compared")
    sidecar_folder(root / "real_clips", 6)
    shutil.copytree(root / "real_clips", root / "frozen")
    for path in (root / "frozen").glob("*.mp4"):
        write_video(path, textured(list(path.name.encode()))[[0] * 9])
    videos = [root / "real_clips", root / "frozen"]
    settings = {"videos": videos, "reference": root / "real_clips", "output_dir": root / "out"} | encoders
    return settings, evaluate_videos(settings)


@pytest.mark.parametrize(
    ("measured", "extras"),
    [
        (["video_0.mp4"], ["video_0_beside_reference.mp4", "base/video_0.mp4", "base/video_0_beside_reference.mp4"]),
        (
            ["a-cat-42-0123abcd.mp4", "a-dog-42-draft-89abcdef.mp4"],
            ["a-cat-42-draft-4567abcd.mp4", "a-dog-42-draft-89abcdef-beside-control.mp4"],
        ),
    ],
    ids=["validate", "generate"],
)
def test_only_the_models_own_videos_count_in_a_folder_that_fvflow_wrote(tmp_path, evaluate, measured, extras):
    (tmp_path / "in/base").mkdir(parents=True)
    for number, name in enumerate([*measured, *extras]):
        write_video(tmp_path / "in" / name, textured(number))
    summary = evaluate(tmp_path / "in")
    assert [row["video"] for row in rows_of(summary)] == measured
    assert min(extras) in " ".join(summary.warnings)


def test_json_has_nine_metrics_with_their_means_inside_their_intervals(compared):
    metrics = compared[1].as_dict()["metrics"]
    assert list(metrics) == WITHOUT_MODELS + WITH_MODELS
    assert all(each["interval"][0] <= each["mean"] <= each["interval"][1] for each in metrics.values())


def test_motion_is_the_speed_at_which_the_clips_were_drawn(compared):
    assert compared[1].sets[0].metrics["motion"].mean == pytest.approx(100 * 16 / 32, rel=0.15)


def test_references_themselves_are_copies_at_no_distance(compared):
    metrics = compared[1].sets[0].metrics
    assert metrics["copying"].mean == pytest.approx(1, abs=0.01)
    assert metrics["distribution_distance"].mean == pytest.approx(0, abs=1e-5)


def test_finding_warns_that_the_frozen_set_wins_by_not_moving(compared):
    (difference,) = compared[1].differences
    assert difference.paired_prompts == 6
    assert "has lower motion" in difference.finding
    assert "frozen moves less, which by itself improves" in difference.finding


def test_each_content_is_decoded_once(compared):
    assert compared[1].decoded == 12


def test_rerun_decodes_nothing_and_gives_the_same_numbers(compared):
    settings, first = compared
    assert evaluate_videos(settings) == first.model_copy(update={"decoded": 0})


def test_page_shows_the_best_and_the_worst_video_of_each_set_and_metric(compared):
    page = Path(compared[1].report).read_text()
    assert page.count('<video src="data:video/mp4') == 2 * 2 * 7
    assert "frozen: worst" in page


def test_papers_table_escapes_names_and_marks_a_clear_winner(compared):
    lines = Path(compared[1].output_dir, "table.tex").read_text().splitlines()
    assert r"Metric & real\_clips & frozen \\" in lines
    (flicker,) = [line.split(" & ") for line in lines if line.startswith("flicker")]
    assert [cell.startswith(r"\textbf") for cell in flicker] == [False, False, False]  # freezing wins nothing


def test_the_set_that_is_better_beyond_chance_is_bold(evaluate, tmp_path):
    sidecar_folder(tmp_path / "steady", 6)
    shutil.copytree(tmp_path / "steady", tmp_path / "flickering")
    for path in (tmp_path / "flickering").glob("*.mp4"):
        frames = textured(list(path.name.encode()))
        frames[::2] //= 2
        write_video(path, frames)
    table = Path(evaluate(tmp_path / "steady", tmp_path / "flickering").output_dir, "table.md").read_text()
    (flicker,) = [line.split(" | ") for line in table.splitlines() if line.startswith("| flicker")]
    assert [cell.startswith("**") for cell in flicker] == [False, True, False]


def test_a_caption_is_no_formula_in_a_spreadsheet(evaluate, clips):
    (clips / "0.txt").write_text("=1+1")
    assert rows_of(evaluate(clips))[0]["caption"] == "'=1+1"


def test_a_rate_for_videos_that_have_their_own_is_refused(evaluate, clips):
    with pytest.raises(ValueError, match="--fps is for sampled videos"):
        evaluate(clips, fps=24)


def test_without_a_network_the_other_metrics_say_why_they_are_missing(evaluate, clips):
    summary = evaluate(clips, reference=clips)
    assert list(summary.metrics) == WITHOUT_MODELS
    assert list(summary.not_measured) == WITH_MODELS
    assert all("HF_HUB_OFFLINE" in reason for reason in summary.not_measured.values())


def test_after_a_move_and_an_edit_only_the_edited_video_is_decoded(evaluate, clips, tmp_path):
    evaluate(clips)
    moved = clips.rename(tmp_path / "moved")
    write_video(moved / "1.mp4", textured(7)[[0] * 9])
    summary = evaluate(moved)
    assert summary.decoded == 1
    assert summary.sets[0].lowest["motion"].video == "1.mp4"


def test_edited_caption_changes_the_alignment_without_decoding(evaluate, clips, encoders):
    before = evaluate(clips, **encoders)
    (clips / "0.txt").write_text("something else entirely")
    after = evaluate(clips, **encoders)
    assert after.decoded == 0
    assert after.metrics["text_alignment"] != before.metrics["text_alignment"]


def test_another_picture_model_rewrites_no_other_feature(evaluate, clips, encoders, tmp_path):
    features = Path(evaluate(clips, **encoders).features)
    before = {path: path.stat().st_mtime_ns for path in features.glob("*/*")}
    evaluate(clips, **encoders | {"picture_model": vision.picture_model(tmp_path / "other", seed=1)})
    assert {path: path.stat().st_mtime_ns for path in before} == before
    assert len(set(features.glob("*/*")) - before.keys()) == 3


def test_ranges_of_one_file_are_measured_apart_and_count_as_one_group(evaluate, tmp_path):
    lines = ["path,start_frame,end_frame,caption"]
    for number in range(3):
        write_video(tmp_path / f"{number}.mp4", textured(number)[[0] * 9 + list(range(9))])
        lines += [f"{number}.mp4,0,9,still {number}", f"{number}.mp4,9,18,moving {number}"]
    (tmp_path / "table.csv").write_text("\n".join(lines))
    summary = evaluate(tmp_path / "table.csv")
    assert [float(row["motion"]) > 10 for row in rows_of(summary)] == [False, True] * 3
    assert summary.sets[0].groups == 3


def test_other_takes_of_the_references_prompts_are_at_no_distance(evaluate, clips, encoders, tmp_path):
    takes = shutil.copytree(clips, tmp_path / "takes")
    for path in takes.glob("*.mp4"):
        write_video(path, textured(list(path.name.encode()))[::-1])
    distance = evaluate(takes, reference=clips, **encoders).metrics["distribution_distance"]
    assert distance.mean == pytest.approx(0, abs=0.005)


def test_still_picture_serves_as_a_reference(evaluate, clips, encoders, tmp_path):
    Image.fromarray(textured(list(b"1.mp4"))[4]).save(tmp_path / "photo.png")
    summary = evaluate(clips, reference=tmp_path / "photo.png", **encoders)
    assert summary.sets[0].highest["likeness"].video == "1.mp4"


def test_folder_of_frames_is_one_video(evaluate, tmp_path):
    (tmp_path / "in/walk").mkdir(parents=True)
    (tmp_path / "in/walk/caption.txt").write_text("a walk")
    for number, frame in enumerate(textured(0)):
        Image.fromarray(frame).save(tmp_path / f"in/walk/{number:03}.png")
    assert evaluate(tmp_path / "in", fps=8).metrics["motion"].mean == pytest.approx(100 * 8 / 32, rel=0.15)


def test_archive_gives_the_values_of_its_folder(evaluate, clips, tmp_path):
    archive = shutil.make_archive(tmp_path / "zipped", "zip", clips)
    assert evaluate(archive).metrics == evaluate(clips, output_dir=tmp_path / "other").metrics


@pytest.mark.s3
def test_output_in_an_object_store_is_reused(evaluate, clips, bucket):
    evaluate(clips, output_dir=f"{bucket}/out")
    assert evaluate(clips, output_dir=f"{bucket}/out").decoded == 0


def test_files_of_a_shells_glob_form_one_set(evaluate, clips):
    (result,) = evaluate(*sorted(clips.glob("*.mp4"))).sets
    assert result.name == "clips"
    assert result.videos == 3


def test_single_video_has_values_but_no_interval(evaluate, clips):
    assert evaluate(clips / "0.mp4").metrics["motion"].interval is None


def test_unreadable_file_is_left_out_with_a_warning(evaluate, clips):
    (clips / "1.mp4").write_bytes((clips / "1.mp4").read_bytes()[:200])
    summary = evaluate(clips)
    assert summary.sets[0].videos == 2
    assert "1.mp4" in summary.warnings[0]


def test_output_within_the_input_is_not_evaluated(evaluate, clips):
    evaluate(clips, output_dir=clips / "out")
    assert evaluate(clips, output_dir=clips / "out").sets[0].videos == 3


def test_users_metric_is_added_from_the_full_frames(evaluate, tmp_path):
    video = write_video(tmp_path / "a.mp4", np.concatenate([solid([level] * 3, 1) for level in (50, 90, 70)]))
    with installed(tmp_path / "package", *example("A metric")):
        summary = evaluate(video, metrics="flashing,flicker")
    assert summary.metrics["flashing"].mean == pytest.approx(30, abs=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"height": 64}, "--height is for sampling a model"),
        ({"metrics": "ssim"}, "needs a reference for each video"),
        ({"reference": "/absent"}, "does not exist"),
    ],
)
def test_wrong_request_is_refused_before_anything_is_written(evaluate, clips, tmp_path, options, message):
    with pytest.raises(RequestError, match=message):
        evaluate(clips, **options)
    assert not (tmp_path / "out").exists()


def test_folder_with_someone_elses_files_is_refused(evaluate, clips):
    with pytest.raises(RequestError, match="did not write"):
        evaluate(clips, output_dir=clips)


def vbench_folder(summary):
    (prompts,) = Path(summary.output_dir).glob("vbench/*-prompts.json")
    return prompts.with_name(prompts.name.removesuffix("-prompts.json"))


def write_vbench_results(folder, video="clip number 0-0.mp4"):
    """Write a result as `VBench.evaluate` in vbench/__init__.py does."""
    results = {"imaging_quality": [0.615, [{"video_path": f"{folder}/{video}", "video_results": 61.5}]]}
    scores = folder.with_name(f"{folder.name}-scores")
    scores.mkdir()
    (scores / "results_2026-03-23-10:00:00_eval_results.json").write_text(json.dumps(results))


def test_vbench_folder_holds_only_videos_named_by_prompt_and_index(evaluate, clips):
    for number, caption in enumerate(["A house.", "A house.", "A cat"]):
        (clips / f"{number}.txt").write_text(caption)
    folder = vbench_folder(evaluate(clips, vbench=True))
    assert sorted(path.name for path in folder.iterdir()) == ["A cat-0.mp4", "A house.-0.mp4", "A house.-1.mp4"]
    assert (folder / "A house.-1.mp4").read_bytes() == (clips / "1.mp4").read_bytes()


def test_prompt_that_no_file_name_can_hold_reaches_vbench_in_its_prompt_file(evaluate, clips):
    prompt = "a 24/7 café" + ", 很长" * 80
    (clips / "0.txt").write_text(prompt)
    folder = vbench_folder(evaluate(clips / "0.mp4", vbench=True))
    (video,) = folder.iterdir()
    assert json.loads(Path(f"{folder}-prompts.json").read_text()) == {video.name: prompt}


def test_vbench_scores_are_read_back_into_the_table(evaluate, clips):
    write_vbench_results(vbench_folder(evaluate(clips, vbench=True)))
    assert "| VBench imaging_quality | 0.6150 |" in Path(evaluate(clips).output_dir, "table.md").read_text()


def test_vbench_scores_of_videos_that_have_changed_are_not_read(evaluate, clips):
    write_vbench_results(vbench_folder(evaluate(clips, vbench=True)))
    write_video(clips / "0.mp4", textured(9))
    summary = evaluate(clips)
    assert summary.sets[0].vbench == {}
    assert "VBench scored other videos" in summary.warnings[0]


def test_vbench_scores_of_other_videos_are_refused(evaluate, clips):
    write_vbench_results(vbench_folder(evaluate(clips, vbench=True)), video="a dog-0.mp4")
    with pytest.raises(RequestError, match="not a video of"):
        evaluate(clips)
