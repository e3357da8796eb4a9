"""The model card and its samples, and what no shared file may hold."""

import getpass
import json
import shutil
import socket

import numpy as np
import pytest
from markdown_it import MarkdownIt

from fastvideo_core import compare_snapshots, open_dataset
from tests.support import reference
from tests.support.datasets import build
from tests.support.media import write_sample
from tests.support.sharing import Exported
from tests.support.training import trained

MARKUP = "ohwx <img src=x> [a](b) *c* `d`\n---\nlicense: mit\n# e"


def frames(path):
    return reference.frames(path, 99).numpy()


def compare(run, **options):
    return compare_snapshots({"run": run, "num_inference_steps": 2} | options)


def test_front_matter_is_what_the_hub_reads(pair_run):
    data = Exported(pair_run).card.data
    assert data.base_model == "Wan-AI/Wan2.2-T2V-A14B-Diffusers"
    assert data.pipeline_tag == "text-to-video"
    assert data.instance_prompt == "ohwx"
    assert data.widget[0] == {"text": "ohwx a red disc", "output": {"url": "samples/dog_step2_1.mp4"}}


@pytest.mark.parametrize("step", [1, 2])
def test_samples_are_the_videos_of_that_step(run, step):
    exported = Exported(run, step=step)
    original = run / f"validation/validation_step_{step}_inference_steps_4_video_0.mp4"
    assert np.array_equal(frames(exported.folder / exported.summary.samples[0]), frames(original))


def test_card_gives_the_settings_of_the_samples(run):
    assert "steps 4; CFG 2; shift 2.5" in Exported(run).card.text


def test_videos_of_compare_are_preferred_and_found_after_the_run_has_moved(run, tmp_path):
    (cell,) = [cell for cell in compare(run, prompt="ohwx rings").cells if cell.step == 1]
    expected = frames(cell.video)
    exported = Exported(run.rename(tmp_path / "moved"), step=1)
    (sample,) = exported.summary.samples
    assert np.array_equal(frames(exported.folder / sample), expected)


def test_comparison_of_weights_that_were_trained_anew_gives_no_samples(home, tmp_path):
    options = {"lora_rank": 2, "max_train_steps": 1, "on_change": "restart"}
    trained(home / "holiday-rows", tmp_path / "run", **options)
    compare(tmp_path / "run", prompt="ohwx rings")
    trained(home / "holiday-rows", tmp_path / "run", seed=1, **options)
    exported = Exported(tmp_path / "run")
    assert exported.summary.samples == []
    assert "run `fvflow compare" in exported.warnings


def test_copy_of_a_training_clip_is_no_sample(run):
    shutil.rmtree(run / "validation")
    compare(run, prompt=["ohwx rings", "ohwx dots"])
    stored = json.loads((run / "comparison/comparison.json").read_text())
    for cell in stored["cells"]:
        cell["is_copy"] = cell["prompt"] == 0
    (run / "comparison/comparison.json").write_text(json.dumps(stored))
    assert [item["text"] for item in Exported(run).card.data.widget] == ["ohwx dots"]


def compare_and_find_only_copies(run):
    compare(run, prompt="ohwx a red disc")
    stored = json.loads((run / "comparison/comparison.json").read_text())
    for cell in stored["cells"]:
        cell["is_copy"] = cell["step"] == 2
    (run / "comparison/comparison.json").write_text(json.dumps(stored))


def test_videos_of_training_do_not_stand_in_for_copies(run):
    compare_and_find_only_copies(run)
    assert Exported(run, step=2).summary.samples == []


def test_sample_that_may_no_longer_be_shared_leaves_the_folder(run):
    earlier = Exported(run, step=2)
    edited, _ = earlier.summary.samples
    (earlier.folder / edited).write_bytes(b"my own cut")
    compare_and_find_only_copies(run)
    assert [name for name in Exported(run, step=2).contents() if name.startswith("samples/")] == [edited]


@pytest.mark.parametrize("deleted", ["*", "*.mp4", "*video_0.mp4", "*.json"])
def test_export_is_unchanged_after_the_videos_of_training_are_deleted(run, deleted):
    before = Exported(run).contents()
    for path in list(run.glob(f"validation/{deleted}")):
        path.unlink()
    assert Exported(run).contents() == before


def test_videos_of_training_do_not_replace_those_of_a_deleted_comparison(run):
    compare(run, prompt="ohwx rings")
    before = Exported(run, step=2).contents()
    shutil.rmtree(run / "comparison")
    assert Exported(run, step=2).contents() == before


@pytest.mark.parametrize("is_only_copy", [True, False])
def test_new_comparison_replaces_a_sample_unless_that_is_the_only_copy(run, is_only_copy):
    Exported(run, step=2)
    if is_only_copy:
        shutil.rmtree(run / "validation")
    compare(run, prompt="ohwx rings")
    kept = ["ohwx a red disc", "-"] if is_only_copy else []
    assert [item["text"] for item in Exported(run, step=2).card.data.widget] == [*kept, "ohwx rings"]


def test_only_copy_leaves_the_folder_once_the_step_is_known_to_copy(run):
    Exported(run, step=2)
    shutil.rmtree(run / "validation")
    compare_and_find_only_copies(run)
    assert not list(Exported(run, step=2).folder.glob("samples/*"))


def test_only_copy_leaves_the_folder_if_the_step_is_trained_anew(home, run):
    Exported(run, step=1)
    shutil.rmtree(run / "validation")
    trained(home / "holiday-rows", run, lora_rank=2, max_train_steps=1, on_change="restart")
    assert not list(Exported(run, step=1).folder.glob("samples/*"))


def test_pair_has_no_samples_that_were_made_with_another_step_of_the_other_expert(pair_run):
    assert Exported(pair_run, step="high=2,low=1").summary.samples
    assert not Exported(pair_run, step="high=1,low=2").summary.samples


def test_video_that_begins_with_a_frame_of_the_dataset_is_no_sample(home, tmp_path):
    build(home / "holiday-footage", tmp_path / "data", model_path="tiny-i2v", preprocess_task="i2v")
    options = {"model_path": "tiny-i2v", "validation_sampling_steps": 1}
    options["validation_prompts"] = [
        {"prompt": "rings", "video": str(home / "holiday-footage/0.mp4")}
    ]  # as `init` does
    trained(tmp_path / "data", tmp_path / "run", lora_rank=2, max_train_steps=1, **options)
    compare(tmp_path / "run", inherit_sampling=False)  # which starts from the dataset's rows
    assert list(tmp_path.glob("run/validation/*step_1*.mp4"))
    assert Exported(tmp_path / "run").summary.samples == []


def test_pairs_video_is_shown_once_although_both_experts_grids_have_it(pair_run):
    compare(pair_run, prompt="ohwx rings")
    assert len(Exported(pair_run).summary.samples) == 1


def test_caption_of_a_clip_that_got_no_row_is_withheld_too(tmp_path):
    write_sample(tmp_path / "clips", "long.mp4", "a long clip")
    write_sample(tmp_path / "clips", "short.mp4", "uncle ambrose naps", count=3)
    build(tmp_path / "clips", tmp_path / "data")
    assert len(open_dataset(tmp_path / "data")) == 1
    options = {"validation_prompts": ["uncle ambrose naps", "rings"], "validation_sampling_steps": 1}
    trained(tmp_path / "data", tmp_path / "run", lora_rank=2, max_train_steps=1, **options)
    assert [item["text"] for item in Exported(tmp_path / "run").card.data.widget] == ["-", "rings"]


def test_every_prompt_is_withheld_if_the_captions_cannot_be_checked(home, run):
    (home / "holiday-rows").rename(home / "away")
    try:
        assert [item["text"] for item in Exported(run).card.data.widget] == ["-", "-"]
    finally:
        (home / "away").rename(home / "holiday-rows")


def test_damaged_video_is_left_out(run):
    (run / "validation/validation_step_2_inference_steps_4_video_0.mp4").write_bytes(b"cut")
    assert len(Exported(run).summary.samples) == 1


@pytest.mark.parametrize("is_compared", [False, True])
def test_no_file_names_the_machine_the_dataset_or_a_caption(home, run, tmp_path, is_compared):
    if is_compared:
        compare(run)  # whose prompts are captions
    exported = Exported(run)
    assert len(exported.summary.samples) == 2
    secrets = [str(home.parent), str(tmp_path), "marguerite", "holiday", "rosalind", "threads=", "trained_on"]
    secrets += [name for name in (socket.gethostname(), getpass.getuser()) if len(name) > 5]  # or chance would match
    for name, content in exported.contents().items():
        assert [secret for secret in secrets if secret.lower().encode() in content.lower()] == [], name


def test_prompt_stays_text_in_the_front_matter(run):
    compare(run, prompt=MARKUP)
    data = Exported(run).card.data
    assert data.widget[0]["text"] == " ".join(MARKUP.split())
    assert data.license is None


def test_prompt_stays_text_in_the_markdown(run):
    compare(run, prompt=MARKUP)
    html = MarkdownIt().render(Exported(run).card.text)
    assert "<code>ohwx &lt;img src=x&gt; [a](b) *c* `d` --- license: mit # e</code>" in html
