"""Tests of `compare` with extra LoRAs, with a run's own sampling settings, and on a pair of experts."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from diffusers import WanPipeline
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from fastvideo_core import compare_snapshots, generate_from_prompts, open_dataset, train_model
from fastvideo_core.config.flags import read_command_line
from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.command_settings import ComparisonSettings, GenerationSettings
from fastvideo_core.evaluation.comparison_plan import plan_comparison
from fastvideo_core.evaluation.generation import plan_generation
from fastvideo_core.evaluation.snapshots import open_run
from fastvideo_core.files.cache import Cache
from fastvideo_core.keys import seed_of
from fastvideo_core.report.choice import ComparedRun
from fastvideo_core.training.chosen_step import read_chosen_step
from tests.support import reference
from tests.support.datasets import build
from tests.support.loras import random_lora, write_lora
from tests.support.media import sidecar_folder
from tests.support.training import settings_for, trained

FOUR_STEPS = {
    "validation_prompts": "a red disc --w 16 --h 16 --f 5",
    "validation_sampling_steps": 4,
    "validation_guidance_scale": 1,
    "validation_flow_shift": 5,
    "validation_solver": "euler",
}
RUN = {"lora_rank": 2, "snapshot_steps": 1, "held_out_samples": 1, "log_validation": False, "variants": "stock"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Return a folder with a dataset, and with a folder of two LoRAs that are named as lightx2v's are."""
    root = tmp_path_factory.mktemp("as_used")
    build(sidecar_folder(root / "in", 3), root / "data", num_frames=5)
    for seed, expert in enumerate(["high", "low"]):
        file = write_lora(root / "lightning", random_lora(seed=seed), alpha=2, format="comfyui")
        file.rename(file.with_name(f"{expert}_noise_model.safetensors"))
    return root


def train_single(root, run, **options):
    extra = f"{root}/lightning/high_noise_model.safetensors:0.5"
    trained(root / "data", run, **RUN | FOUR_STEPS | {"max_train_steps": 1, "validation_lora": extra} | options)
    return run


def test_rows_of_one_clip_count_as_one_take(tmp_path):
    clips = sidecar_folder(tmp_path / "in", 2)
    build(clips, tmp_path / "small", num_frames=1)
    build(clips, tmp_path / "long", num_frames=5)
    trained(f"{tmp_path}/small,{tmp_path}/long", tmp_path / "run", lora_rank=2, max_train_steps=1, variants="stock")
    assert sorted(row.take for row in open_run(str(tmp_path / "run"), Cache(), None).trained) == [0, 0, 1, 1]


@pytest.fixture(scope="module")
def single(root):
    return train_single(root, root / "single")


def spoil(snapshot):
    """Make a snapshot far worse than the base model."""
    file = snapshot / "pytorch_lora_weights.safetensors"
    with safe_open(file, "pt") as opened:
        header = opened.metadata()
    random = torch.Generator().manual_seed(int(snapshot.name[-1]))
    save_file({key: torch.randn(value.shape, generator=random) for key, value in load_file(file).items()}, file, header)


@pytest.fixture(scope="module")
def pair(root, two_experts):
    """Return a pair whose only good snapshots are high's first and low's second, and its comparison."""
    run = root / "pair"
    options = RUN | FOUR_STEPS | {"model_path": two_experts, "validation_lora": root / "lightning"}
    train_model(settings_for(root / "data", run, **options))
    for name in ("high/export-2", "high/export-3", "low/export-1", "low/export-3"):
        spoil(run / name)
    return run, compare_snapshots({"run": run})


def plan(run, **options):
    return plan_comparison(ComparisonSettings.parse({"run": run} | options))


def test_the_loss_is_that_of_diffusers_with_the_extra_lora_at_the_four_steps(root, single):
    comparison = compare_snapshots({"run": single})
    assert comparison.sigmas == pytest.approx([0.625, 5 / 6, 0.9375, 1])

    held_out = json.loads((single / "export/fvflow.json").read_text())["held_out"]
    (row,) = [row for row in open_dataset(root / "data") if row["id"] in held_out]
    pipeline = WanPipeline.from_pretrained(reference.T2V)
    for name, (down, up) in random_lora(seed=0).items():
        pipeline.transformer.get_submodule(name).weight.data += 0.5 * (2 / 4) * up @ down
    pipeline.load_lora_weights(single / "export-1/pytorch_lora_weights.safetensors")
    mean, std = (torch.tensor(pipeline.vae.config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std"))
    clean = ((row["vae_latent"] - mean) / std)[None]
    text = F.pad(row["text_embedding"], (0, 0, 0, 512 - len(row["text_embedding"])))[None]
    random = torch.Generator().manual_seed(seed_of(42, row["id"], "comparison"))
    expected = []
    for sigma in reversed(comparison.sigmas):
        noise = torch.randn(clean.shape, generator=random)
        with torch.no_grad():
            velocity = pipeline.transformer(clean.lerp(noise, sigma), torch.tensor([1000 * sigma]), text).sample
        expected.insert(0, float(F.mse_loss(velocity, noise - clean)))
    assert comparison.held_out_loss[1] == pytest.approx(expected, rel=1e-4)


def test_losses_on_a_rounded_base_are_stored_apart(single):
    assert plan(single, base_precision="fp8").loss_keys != plan(single).loss_keys


def test_strengths_leave_the_extra_lora_at_its_own(single):
    models = [request.model for request in plan(single, strengths=0.7).requests({(0,), (1,)}).values()]
    assert [[lora.strength for lora in model.loras] for model in models] == [[0.5], [0.7, 0.5]]


def test_a_flag_replaces_only_its_own_setting_of_the_run(single):
    settings = plan(single, sigmas="1,0.5").settings
    assert (settings.sigmas, settings.flow_shift, settings.guidance_scale) == ((1, 0.5), None, 1)


def test_the_runs_sampling_can_be_left_out(single):
    planned = plan(single, inherit_sampling=False)
    assert planned.run.extra_loras == ()
    assert {(case.origin, case.steps) for case in planned.cases} == {
        ("a held-out caption", 50),
        ("a training caption", 50),
    }


def test_prompts_that_are_edited_after_the_run_has_finished_are_used(root, single, tmp_path):
    run = train_single(root, shutil.copytree(single, tmp_path / "run"), validation_prompts="a blue disc")
    assert [case.caption for case in plan(run).cases] == ["a blue disc"]


def test_a_missing_lora_of_the_run_is_refused_with_a_remedy(root, tmp_path):
    extra = shutil.copy(root / "lightning/low_noise_model.safetensors", tmp_path)
    run = train_single(root, tmp_path / "run", validation_lora=extra)
    Path(extra).unlink()
    with pytest.raises(RequestError, match="Give its new place as --lora"):
        plan(run)


def test_a_snapshot_of_the_run_is_refused_as_an_extra_lora(single):
    with pytest.raises(RequestError, match="is a snapshot of this run"):
        plan(single, lora=single / "export")


def test_each_expert_gets_its_own_best_step(pair):
    run, comparison = pair
    assert {expert: choice.best_step for expert, choice in comparison.experts.items()} == {"high": 1, "low": 2}
    assert comparison.best_snapshots == [f"{run}/high/export-1", f"{run}/low/export-2"]
    assert read_chosen_step(str(run)) == (1, 2)


def test_generating_from_a_run_names_the_snapshots_that_were_chosen_over_its_last(pair, tmp_path, caplog):
    run, _ = pair
    plan_generation(GenerationSettings.parse({"model_path": run, "prompt": "a", "output_dir": tmp_path}))
    assert f"--lora {run}/high/export-1 --lora {run}/low/export-2" in caplog.text


def test_choosing_one_experts_step_leaves_the_other_at_its_best(pair, tmp_path):
    run = shutil.copytree(pair[0], tmp_path / "run", symlinks=True)
    ComparedRun(str(run / "comparison")).choose("high", 2)
    assert read_chosen_step(str(run), by_user=True) == (2, 2)


def test_the_summary_says_how_to_export_both_steps(pair):
    run, comparison = pair
    assert comparison.export_command == f"fvflow export {run} --step high=1,low=2"


def test_each_expert_is_scored_at_its_own_two_steps(pair):
    _, comparison = pair
    assert comparison.experts["high"].sigmas == pytest.approx([0.9375, 1])
    assert comparison.experts["low"].sigmas == pytest.approx([0.625, 5 / 6])


def test_a_pair_does_not_generate_every_combination(pair):
    _, comparison = pair
    assert comparison.generated == 1 + 3 + 2  # the base model, each high step, and the other two low steps


def test_a_pair_is_not_generated_again(pair):
    assert compare_snapshots({"run": pair[0]}).generated == 0


def test_the_command_makes_the_video_of_both_best_steps(pair, tmp_path):
    _, comparison = pair
    words = [*shlex.split(comparison.command)[2:], "--prompt", "a red disc", "--output-dir", str(tmp_path)]
    values = read_command_line(words, GenerationSettings).values
    (video,) = generate_from_prompts(values | {"height": 16, "width": 16, "num_frames": 5}).videos
    best = [cell for cell in comparison.cells if (cell.expert, cell.step) in {("high", 1), ("low", 2)}]
    assert [Path(cell.video).read_bytes() for cell in best] == 2 * [Path(video.video).read_bytes()]


@pytest.mark.parametrize("sentence", ["The best high-noise step is 1", "The best low-noise step is 2"])
def test_the_page_and_the_summary_name_both_steps(pair, sentence):
    _, comparison = pair
    assert sentence in Path(comparison.report).read_text()
    assert any(str(block).startswith(sentence) for block in comparison.describe())


def test_experts_with_different_snapshots_and_no_held_out_rows_each_take_their_last(root, two_experts, tmp_path):
    for expert, steps in {"high": 2, "low": 1}.items():
        options = RUN | FOUR_STEPS | {"expert": expert, "max_train_steps": steps, "held_out_samples": 0}
        trained(root / "data", tmp_path / expert, model_path=two_experts, export_adapter_only=True, **options)
    assert compare_snapshots({"run": tmp_path}).best_snapshots == [
        f"{tmp_path}/high/export-2",
        f"{tmp_path}/low/export-1",
    ]
