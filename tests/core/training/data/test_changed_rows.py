"""Tests of resuming after the clips were edited. Captions record which rows were trained on or held out."""

import json
import shutil

import pytest

from fastvideo_core import open_dataset, train_model
from fastvideo_core.dataset.cleanup import collect_garbage
from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.training.data.held_out import unseen_rows
from fastvideo_core.training.methods.flow_matching.objective import FlowMatching
from fastvideo_core.training.run_folder import RunFolder
from fastvideo_core.training.status import pair_status
from tests.support.datasets import build
from tests.support.media import write_sample
from tests.support.published import write_published
from tests.support.released_runs import as_released
from tests.support.training import crashed_in_step, results, settings_for, slow, summary

LORA = {"lora_rank": 1, "lora_layers": "blocks.0.attn1.to_q", "export_adapter_only": True, "dataloader_num_workers": 0}
EPOCH = LORA | {"train_batch_size": 8}  # each step sees every row


class Job:
    """A folder of clips, their dataset and a training run. Each caption starts with its video's number."""

    def __init__(self, root):
        self.clips = root / "in"
        self.data = root / "data"
        self.run = root / "run"
        self.options = {}
        self.learned = set()
        self.scored = set()

    def add(self, *numbers):
        for number in numbers:
            write_sample(self.clips, f"{number}.mp4", f"{number} as first captioned", count=20)

    def remove(self, number):
        for path in self.clips.glob(f"{number}.*"):
            path.unlink()

    def rename_all(self):
        for path in list(self.clips.iterdir()):
            path.rename(path.with_name(f"renamed-{path.name}"))

    def caption_all_anew(self):
        for path in self.clips.glob("*.txt"):
            path.write_text(f"{path.read_text()} and corrected")

    def build(self, **options):
        build(self.clips, self.data, force=True, **self.options, **options)

    def train(self, steps, run=None, **options):
        self.scored.clear()
        train_model(settings_for(self.data, run or self.run, max_train_steps=steps, **EPOCH | self.options | options))

    def note(self, name="export"):
        return json.loads((self.run / name / "fvflow.json").read_text())


def video_numbers(captions):
    return {caption.split()[0] for caption in captions}


@pytest.fixture(scope="module")
def four_clips(tmp_path_factory):
    job = Job(root := tmp_path_factory.mktemp("four"))
    job.add(0, 1, 2, 3)
    job.build()
    return root


@pytest.fixture
def job(four_clips, tmp_path, monkeypatch):
    """Return a Job with four clips, which records trained captions in `learned` and held-out captions in `scored`."""
    job = Job(shutil.copytree(four_clips, tmp_path / "job"))
    make_example = FlowMatching.example

    def example(self, row, random, *, held_out=False):
        (job.scored if held_out else job.learned).add(row["caption"])
        return make_example(self, row, random, held_out=held_out)

    monkeypatch.setattr(FlowMatching, "example", example)
    return job


@pytest.mark.parametrize(
    ("choice", "resumed_from", "release"), [("continue", 1, None), slow("restart", 0, None), slow("continue", 1, 2)]
)
def test_removed_clip_blocks_resuming_and_is_not_trained_on_afterwards(job, choice, resumed_from, release):
    with crashed_in_step(2):
        job.train(2, checkpointing_steps=1)
    if release:
        as_released(job.run, release)
    job.remove(3)
    job.build()
    with pytest.raises(RequestError, match=r"1 of the run's rows have been removed.*continue.*restart"):
        job.train(2)
    job.learned.clear()
    job.train(2, on_change=choice)
    assert video_numbers(job.learned) == {"0", "1", "2"}
    assert summary(job.run)["resumed_from"] == resumed_from


@pytest.mark.slow
def test_on_change_continue_picks_up_corrected_captions(job):
    with crashed_in_step(2):
        job.train(2, checkpointing_steps=1, on_change="continue")
    job.caption_all_anew()
    job.build()
    job.learned.clear()
    job.train(2, on_change="continue")
    assert job.learned == {f"{number} as first captioned and corrected" for number in range(4)}


@pytest.mark.slow
def test_run_resumes_on_renamed_clips_in_a_new_dataset(job):
    job.train(1)
    job.rename_all()
    shutil.rmtree(job.data)
    job.data = job.data.with_name("elsewhere")
    job.build()
    job.train(2)
    assert summary(job.run)["resumed_from"] == 1


def test_on_change_continue_with_no_steps_left_is_refused(job):
    job.train(1)
    before = results(job.run)
    job.build(trigger_word="ohwx")
    with pytest.raises(RequestError, match="--on-change continue and a --max-train-steps of at least 2"):
        job.train(1, on_change="continue")
    assert results(job.run) == before


@pytest.mark.slow
def test_new_trigger_word_is_recorded_only_in_snapshots_trained_with_it(job):
    job.train(1, snapshot_steps=0)
    job.build(trigger_word="ohwx")
    job.train(2, snapshot_steps=1, on_change="continue")
    assert "trigger_word" not in job.note("export-1")
    assert job.note("export-2")["trigger_word"] == "ohwx"


def add_clips(job):
    job.add(4, 5, 6)
    job.build()


def disguise_every_row(job):
    """Change the name, caption and frame window of every row, but keep the footage."""
    job.rename_all()
    job.caption_all_anew()
    job.build(num_frames=5, clips_per_video=2)
    collect_garbage(str(job.data))


def copy_every_clip(job):
    for path in list(job.clips.glob("*.mp4")):
        shutil.copy(path, path.with_name(f"copy-{path.name}"))
        path.with_name(f"copy-{path.stem}.txt").write_text(f"{path.stem} in other words")
    job.build()


@pytest.mark.parametrize(
    ("edit", "options", "scored"),
    [
        (add_clips, {"held_out_samples": 3}, 3),
        slow(disguise_every_row, {"held_out_samples": 4}, 1),
        slow(copy_every_clip, {"seed": 7}, 1),
        slow(Job.build, {"held_out_samples": 3, "seed": 7}, 1),
    ],
)
def test_footage_that_was_trained_on_is_never_held_out(job, edit, options, scored):
    job.train(1, held_out_samples=1)
    edit(job)
    job.train(2, **{"held_out_samples": 1, "on_change": "continue"} | options)
    assert len(video_numbers(job.scored)) == scored
    assert not video_numbers(job.scored) & video_numbers(job.learned)


@pytest.mark.slow
def test_formerly_held_out_row_is_not_held_out_again_after_training_on_it(job):
    for steps, count in enumerate((2, 1, 2), 1):
        job.train(steps, held_out_samples=count, on_change="continue")
    assert len(job.scored) == 1
    assert not job.scored & job.learned


@pytest.mark.slow
def test_restart_may_hold_out_any_row(job):
    job.train(1)
    job.train(1, held_out_samples=2, on_change="restart")
    assert len(job.scored) == 2


@pytest.mark.slow
@pytest.mark.parametrize("release", [None, 1, 2])
@pytest.mark.parametrize("start", ["model_path", "init_lora", "resume_from_checkpoint"])
def test_footage_that_the_starting_weights_were_trained_on_is_not_held_out(job, tmp_path, start, release):
    job.train(1, export_adapter_only=False)
    if release:
        as_released(job.run, release)
    job.add(4)
    job.build()
    path = job.run / ("checkpoints/checkpoint-1" if start == "resume_from_checkpoint" else "export")
    job.train(2, tmp_path / "second", held_out_samples=2, on_change="continue", **{start: path})
    assert video_numbers(job.scored) == {"4"}


@pytest.mark.slow
def test_lora_file_alone_identifies_its_training_footage(job, tmp_path):
    job.train(1)
    lora = shutil.copy(job.run / "export/comfyui_lora.safetensors", tmp_path / "mine.safetensors")
    shutil.rmtree(job.run)
    job.add(4)
    job.build()
    job.train(1, held_out_samples=2, init_lora=lora)
    assert video_numbers(job.scored) == {"4"}


@pytest.mark.slow
def test_comparison_skips_held_out_rows_that_an_earlier_release_trained_on(job):
    """Release 0.2 could hold out rows that it had trained on. Only the first snapshot records which those were."""
    job.train(1, snapshot_steps=1)
    job.add(4)
    job.build()
    job.train(2, held_out_samples=2, on_change="continue")
    as_released(job.run)
    dataset = open_dataset(job.data)
    ids = dict(zip(dataset.column("file_name"), dataset.ids(), strict=True))
    beginning = json.loads((job.run / "beginning.json").read_text())
    beginning["held_out"] = [[0, ids["0.mp4"]], [0, ids["4.mp4"]]]
    (job.run / "beginning.json").write_text(json.dumps(beginning))
    shutil.rmtree(job.run / "checkpoints")
    unseen = unseen_rows([RunFolder(str(job.run))], [dataset], Cache())
    assert [dataset[position]["file_name"] for _, position in unseen] == ["4.mp4"]


@pytest.fixture
def pair(job, tmp_path):
    """Return a two-expert job whose high-noise run has finished and whose low-noise run was interrupted."""
    write_published(tmp_path / "model", "2.2-t2v")
    job.options = {"model_path": tmp_path / "model"}
    job.build()
    job.train(2, job.run / "high", expert="high", held_out_samples=1)
    with crashed_in_step(2):
        job.train(2, held_out_samples=1, checkpointing_steps=1)
    return job


@pytest.mark.slow
def test_added_clips_do_not_block_resuming_a_two_expert_run(pair):
    add_clips(pair)
    pair.train(2, held_out_samples=1)
    assert len(pair.scored) == 1
    assert not pair.scored & pair.learned


@pytest.mark.slow
def test_two_expert_status_counts_both_experts(pair):
    status = pair_status(str(pair.run))
    assert status.state == "incomplete"
    assert status.step == 3
    assert status.steps == 4
    assert {name: each.state for name, each in status.experts.items()} == {"high": "complete", "low": "incomplete"}
    pair.train(2, held_out_samples=1)
    status = pair_status(str(pair.run))
    assert status.export == f"{pair.run}/export"
    assert status.spent_in_all.worker_hours > max(each.spent_in_all.worker_hours for each in status.experts.values())


@pytest.mark.slow
def test_added_prompts_leave_a_finished_ode_init_run_unchanged(tmp_path):
    rollouts = {"preprocess_task": "ode_trajectory", "num_frames": 9, "num_inference_steps": 4, "guidance_scale": 1}
    settings = settings_for(tmp_path / "data", tmp_path / "ode_init", objective="ode_init", max_train_steps=1)
    for prompts in ("a red disc\n", "a red disc\na blue disc\n"):
        (tmp_path / "prompts.txt").write_text(prompts)
        build(tmp_path / "prompts.txt", tmp_path / "data", **rollouts)
        finished = train_model(settings)
    assert finished.resumed_from == 1
    assert finished.samples == 1
