"""Tests of `fvflow evaluate` on models, which it samples."""

import csv

import pytest

from fastvideo_core import generate_from_prompts
from fastvideo_core.errors import RequestError
from tests.support.datasets import build
from tests.support.loras import SIZE, random_lora, write_lora
from tests.support.media import sidecar_folder
from tests.support.training import trained


def captions_by_set(summary):
    with open(f"{summary.output_dir}/videos.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    return [[row["caption"] for row in rows if row["set"] == each.name] for each in summary.sets]


def test_model_is_sampled_on_the_prompts_of_the_videos_that_it_is_compared_with(evaluate, tmp_path):
    prompts = ["a blue square", "a red disc"]
    generate_from_prompts({"model_path": "tiny", "prompt": prompts, "output_dir": tmp_path / "made"} | SIZE)
    summary = evaluate(tmp_path / "made", "tiny", num_videos=1, **SIZE)
    assert captions_by_set(summary) == [prompts, prompts]


def test_more_prompts_and_seeds_sample_only_the_new_videos(evaluate):
    evaluate("tiny", prompt="b", num_videos=1, **SIZE)
    summary = evaluate("tiny", prompt=["a", "b"], num_videos=2, **SIZE)
    assert summary.generated == 3
    assert summary.reused == 1


def test_run_that_has_learned_nothing_gives_its_base_models_videos(evaluate, tmp_path):
    """Only the same prompts, seeds, size and trigger word can make the differences vanish."""
    build(sidecar_folder(tmp_path / "in", 3), tmp_path / "data", trigger_word="ohwx")
    trained(tmp_path / "data", tmp_path / "run", max_train_steps=1, learning_rate=1e-12, lora_rank=2)
    summary = evaluate(tmp_path / "run", model_path="tiny", num_videos=1, num_inference_steps=2)
    (difference,) = summary.differences
    assert difference.paired_prompts == 3
    assert difference.metrics["motion"].mean == pytest.approx(0, abs=0.01 * summary.metrics["motion"].mean)


def test_models_with_different_trigger_words_are_still_paired(evaluate, tmp_path):
    clips = sidecar_folder(tmp_path / "in", 1)
    for word in ("ohwx", "zwx"):
        build(clips, tmp_path / f"data-{word}", trigger_word=word)
        trained(tmp_path / f"data-{word}", tmp_path / word, max_train_steps=1, lora_rank=2)
    summary = evaluate(tmp_path / "ohwx", tmp_path / "zwx", prompt="[trigger] runs", num_videos=1, **SIZE)
    assert captions_by_set(summary) == [["ohwx runs"], ["zwx runs"]]
    assert summary.differences[0].paired_prompts == 1


def test_lora_file_is_evaluated_on_the_base_model(evaluate, tmp_path):
    lora = write_lora(tmp_path, random_lora(), 4, "kohya")
    base, with_lora = evaluate(lora, model_path="tiny", prompt="a", num_videos=1, **SIZE).sets
    assert base.name == "tiny"
    assert with_lora.metrics["flicker"] != base.metrics["flicker"]


def test_model_without_prompts_is_refused(evaluate):
    with pytest.raises(RequestError, match="Give --prompt or --prompt-file"):
        evaluate("tiny")
