"""Tests of how training uses a folder's repeats, sizes, masks and regularisation mark."""

from collections import Counter

import pytest
import torch

from fastvideo_core.errors import RequestError
from fastvideo_core.models.families import open_model
from fastvideo_core.sampling.case_planner import plan_cases
from fastvideo_core.sampling.video_settings import ValidationSettings
from fastvideo_core.training.data.datasets import TrainingData
from fastvideo_core.training.methods.flow_matching.objective import flow_loss
from tests.support.datasets import build
from tests.support.folders import left_half, write_photo, write_picture
from tests.support.media import write_sample
from tests.support.trainers import trainer_of
from tests.support.training import column, forecast, metrics, on_ranks, settings_for, steps_of, trained

DOGS = [f"dogs/{number}.png" for number in range(8)]
LORA = {"lora_rank": 2, "export_adapter_only": True}


def build_folders(root, output, repeats=2):
    """Build a clip, a masked photo at two sizes, and 8 photos for regularisation. With 2 repeats, the subject has 5."""
    photos = {"path": "photos", "resolutions": "32x32,64x64", "num_repeats": repeats, "mask_path": root / "masks"}
    build(root / "data", output, folders=[photos, {"path": "dogs", "is_reg": True}], trigger_word="ohwx")
    return output


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("folders")
    write_sample(root / "data", "subject.mp4", "a clip")
    write_photo(root / "data/photos", "a.png", "a photo")
    write_picture(root / "masks/a.png", left_half())
    for name in DOGS:
        write_photo(root / "data/dogs", name.removeprefix("dogs/"), f"a dog {name}")
    return root


@pytest.fixture(scope="module")
def dataset(root):
    return build_folders(root, root / "dataset")


def examples_of(dataset, steps, **options):
    settings = settings_for(dataset, "/nowhere", max_train_steps=steps, **options)
    return [example for step in steps_of(settings) for example in step]


@pytest.mark.parametrize("loader", ["map", "streaming"])
def test_epoch_has_each_repeat_and_as_many_samples_for_regularisation(dataset, loader):
    examples = examples_of(dataset, 80, loader=loader)
    first_epoch = Counter((each.name, each.target.shape[-1]) for each in examples[:10] if each.name not in DOGS)
    assert first_epoch == {("subject.mp4", 4): 1, ("photos/a.png", 4): 2, ("photos/a.png", 8): 2}
    assert Counter(each.name for each in examples if each.name in DOGS) == dict.fromkeys(DOGS, 5)
    assert len({float(each.target.sum()) for each in examples}) == 80  # no two have the same noise


def test_packs_keep_the_shares_of_the_folders(dataset):
    examples = examples_of(dataset, 100, pack_tokens=32)
    counts = Counter(each.name.partition("/")[0] for each in examples)
    shares = {name: count / len(examples) for name, count in counts.items()}
    assert shares == pytest.approx({"subject.mp4": 0.1, "photos": 0.4, "dogs": 0.5}, abs=0.03)


def test_epochs_count_repeats_and_regularisation(dataset):
    settings = {"model_path": "tiny", "data_path": dataset, "output_dir": "/nowhere", "max_train_epochs": 3}
    assert forecast(settings)["steps"] == 30


def test_whole_clips_are_held_out_and_never_regularisation(dataset):
    choices = set()
    for seed in range(6):
        settings = settings_for(dataset, "/nowhere", held_out_samples=2, seed=seed)
        data = TrainingData(settings, open_model("tiny", settings.cache))
        choices.add(tuple(data.sources[0].dataset[row]["file_name"] for _, row in data.held_out))
    assert choices == {("subject.mp4",), ("photos/a.png", "photos/a.png")}


def test_validation_shows_each_clip_of_the_subject_once(dataset):
    settings = ValidationSettings.parse({"model_path": "tiny", "data_path": dataset, "output_dir": "/nowhere"})
    cases = plan_cases(settings, open_model("tiny", settings.cache))
    assert [case.caption for case in cases] == ["ohwx, a photo", "ohwx, a clip"]


def test_only_the_white_of_a_mask_gets_a_gradient(dataset):
    example = next(each for each in examples_of(dataset, 10) if each.target.shape[-1] == 8)
    velocity = torch.zeros_like(example.target, requires_grad=True)
    loss = trainer_of().objective.loss(velocity, example)
    loss.backward()
    assert float(loss.detach()) == pytest.approx(float(example.target[..., :4].square().mean()))
    assert not velocity.grad[..., 4:].any()


@pytest.mark.parametrize(
    ("mask", "given", "expected"),
    [
        ([1, 1, 1], 0, 14 / 3),
        ([0.5], 0, 14 / 3),
        ([1, 0.5, 0], 0, 3 / 1.5),
        ([1, 0.5, 0, 1], 1, 4),  # the latents were cut to three frames, and the first is given
        ([1, 0, 0], 1, 0),
    ],
)
def test_masked_loss_is_the_weighted_mean(mask, given, expected):
    target = torch.tensor([1.0, 2, 3])[None, :, None, None].expand(2, 3, 2, 2)
    weights = torch.tensor(mask)[:, None, None].expand(-1, 2, 2)
    assert float(flow_loss(torch.zeros_like(target), target, given, weights)) == pytest.approx(expected)


def test_resumed_run_is_the_same_until_a_folders_repeats_change(root, tmp_path):
    dataset = build_folders(root, tmp_path / "dataset")
    whole = trained(dataset, tmp_path / "whole", max_train_steps=12, **LORA)
    trained(dataset, tmp_path / "run", max_train_steps=7, **LORA)
    resumed = trained(dataset, tmp_path / "run", max_train_steps=12, **LORA)
    assert column(resumed, "train_loss") == column(whole, "train_loss")

    build_folders(root, dataset, repeats=3)
    with pytest.raises(RequestError, match="2 of the run's rows have been removed or changed"):
        trained(dataset, tmp_path / "run", max_train_steps=13, **LORA)


def test_lost_index_does_not_silently_lose_the_repeats(root, tmp_path):
    dataset = build_folders(root, tmp_path / "dataset")
    next(dataset.rglob("index-*")).unlink()
    with pytest.raises(RequestError, match="fvflow rerun"):
        examples_of(dataset, 1)
    build_folders(root, dataset)
    assert forecast(settings_for(dataset, "/nowhere"))["samples"] == 10


@pytest.mark.slow
def test_masked_packs_give_the_same_gradients_under_sequence_parallelism(dataset, tmp_path):
    alone = trained(dataset, tmp_path / "alone", pack_tokens=48)
    on_ranks(2, settings_for(dataset, tmp_path / "split", pack_tokens=48, sp_size=2))
    for name in ("train_loss", "grad_norm"):
        assert column(metrics(tmp_path / "split"), name) == pytest.approx(column(alone, name), rel=1e-3)
