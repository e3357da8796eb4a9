"""Tests of the training examples and losses of the flow matching and ODE initialisation objectives."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from scipy import stats

from fastvideo_core import open_dataset
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.families import open_model
from fastvideo_core.training.data.datasets import TrainingData
from tests.support import reference
from tests.support.datasets import build, raw_rows
from tests.support.training import settings_for


def objective_and_examples(location, count=1, **options):
    settings = settings_for(location, "unused", **options)
    dataset = open_dataset(location)
    model = open_model(settings.model_path, Cache())
    objective = settings.method.objective_class(settings, model, dataset.recipe)
    row = dataset[0]
    return objective, [objective.example(row, torch.Generator().manual_seed(seed)) for seed in range(count)]


@pytest.mark.parametrize("name", ["t2v", "normalised"])
def test_true_velocity_has_zero_loss_for_raw_and_normalised_latents(data, name):
    clean = reference.normalised(raw_rows(data / "t2v")[0]["vae_latent"])
    objective, (example,) = objective_and_examples(data / name)
    velocity = (example.video.latents - clean) / (example.video.timesteps / 1000)
    assert objective.loss(velocity, example) < 1e-8
    assert objective.loss(velocity * 0, example) > 1


def test_i2v_input_concatenates_noise_mask_and_condition_cut_to_num_latent_t(data):
    _, (example,) = objective_and_examples(data / "i2v", model_path="tiny-i2v", num_latent_t=2)
    row = raw_rows(data / "i2v")[0]
    latents = example.video.latents
    assert latents.shape == (36, 2, 4, 4)
    assert example.target.shape == (16, 2, 4, 4)
    assert latents[16:20].mean(dim=(0, 2, 3)).tolist() == [1, 0]
    assert torch.equal(latents[20:], row["first_frame_latent"][:, :2])
    assert torch.equal(example.video.image, row["clip_feature"])


def test_caption_dropout_zeroes_the_embedding_at_the_given_rate(data):
    _, sampled_examples = objective_and_examples(data / "t2v", 400, cfg=0.25)
    assert {example.video.text.shape for example in sampled_examples} == {(512, 32)}
    assert stats.binomtest(sum(not example.video.text.any() for example in sampled_examples), 400, 0.25).pvalue > 0.01


@pytest.mark.parametrize("sampling", ["uniform", "logit_normal"])
@pytest.mark.parametrize("expert", [None, "high", "low"])
def test_timesteps_follow_their_distribution_within_the_experts_range(data, two_experts, sampling, expert):
    model = two_experts if expert else "tiny"
    _, sampled_examples = objective_and_examples(
        data / "t2v", 300, model_path=model, expert=expert, timestep_sampling=sampling, flow_shift=4
    )
    levels = np.random.default_rng(0).random(20_000)
    levels = levels if sampling == "uniform" else 1 / (1 + np.exp(-stats.norm.ppf(levels)))
    sigmas = 4 * levels / (1 + 3 * levels)
    expected = {None: sigmas, "high": sigmas[sigmas >= 0.875], "low": sigmas[sigmas < 0.875]}[expert]
    ours = np.array([float(example.video.timesteps) / 1000 for example in sampled_examples])
    assert stats.ks_2samp(ours, expected).pvalue > 0.01
    assert not expert or set(ours >= 0.875) == {expert == "high"}


def test_ode_init_uses_a_stored_state_per_block_and_scores_only_noisy_blocks(data):
    row = raw_rows(data / "ode")[0]
    states = dict(zip(row["trajectory_timesteps"].tolist(), row["trajectory_latents"][0], strict=True))
    objective, sampled_examples = objective_and_examples(data / "ode", 200, objective="ode_init")

    # Two blocks that each take one of five stored states give 25 combinations.
    assert len({tuple(example.video.timesteps.tolist()) for example in sampled_examples}) == 25
    for example in sampled_examples:
        first, second = example.video.timesteps.tolist()
        noisy = torch.cat([states[first][:, :3], states[second][:, 3:]], dim=1)
        assert torch.equal(example.video.latents, noisy)
        errors = [
            (noisy - timestep / 1000 - states[0])[:, at : at + 3]
            for at, timestep in ((0, first), (3, second))
            if timestep
        ]
        expected = float(torch.cat(errors).square().mean()) if errors else 0
        assert float(objective.loss(torch.ones_like(noisy), example)) == pytest.approx(expected, rel=1e-4)


def test_fastvideo_trajectories_yield_the_states_at_the_student_timesteps(tmp_path):
    levels = 1 - np.arange(48) / 48
    tensors = {
        "text_embedding": np.ones((4, 32)),
        "trajectory_latents": np.arange(48).reshape(1, 48, 1, 1, 1, 1) * np.ones((16, 3, 2, 2)),
        "trajectory_timesteps": 5000 * levels / (1 + 4 * levels),
    }
    row = {"id": "a", "file_name": "a", "caption": "a", "media_type": "text"}
    for name, array in tensors.items():
        row |= {f"{name}_bytes": array.astype("f4").tobytes(), f"{name}_shape": array.shape, f"{name}_dtype": "float32"}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "rows.parquet")
    _, sampled_examples = objective_and_examples(tmp_path, 60, objective="ode_init")
    timestep_by_state = {
        int(each.video.latents.mean()): round(float(each.video.timesteps), 2) for each in sampled_examples
    }
    assert timestep_by_state == {0: 995.76, 11: 937.5, 23: 833.33, 35: 625, 47: 0}
    assert {float(each.target.mean()) for each in sampled_examples} == {47}


def test_student_uses_updated_dataset_timesteps_without_a_shard_rewrite(tmp_path):
    (tmp_path / "p.txt").write_text("a red disc")
    options = {"preprocess_task": "ode_trajectory", "num_inference_steps": 4, "keep_states": "all"}
    build(tmp_path / "p.txt", tmp_path / "data", **options)
    assert build(tmp_path / "p.txt", tmp_path / "data", **options, student_timesteps="1000,500")["written"] == 0
    loaded = TrainingData(settings_for(tmp_path / "data", tmp_path, objective="ode_init"), open_model("tiny", Cache()))
    assert loaded.objective.student.timesteps == (1000, 500)
