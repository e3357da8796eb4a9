"""Two ranks that split LTX-2's sequence must equal one process, with every kind of token in it."""

import json

import pytest
from safetensors.torch import load_file, save_file

from tests.support.datasets import build
from tests.support.ltx2 import write_ltx2
from tests.support.media import write_sample
from tests.support.sound import write_clip
from tests.support.training import assert_same_update, on_ranks, settings_for, trained

pytestmark = pytest.mark.slow

SAMPLES = {"log_validation": True, "validation_steps": 3, "validation_sampling_steps": 2}
RUNS = {"full": {"gradient_checkpointing": True}, "lora": {"lora_rank": 2, **SAMPLES}}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Train on two ranks and alone, with first frames, keyframes, a control, and sound in one of two clips.

    A latent frame has 9 tokens and the sound has 27, so the ranks' slices need padding.
    """
    root = tmp_path_factory.mktemp("split")
    model = write_ltx2(root / "model", "2.5")
    file = model / "transformer/diffusion_pytorch_model.safetensors"
    weights = load_file(file)
    weights["keyframes_abs_pos_embedding"][0, 0] = 1  # zeros would hide a mark on the wrong tokens
    save_file(weights, file)
    write_clip(root / "in/loud.mp4", 1.5, side=96, caption="a red disc")
    write_sample(root / "in", "silent.mp4", "a blue disc", count=17, height=96, width=96)
    size = {"max_height": 96, "max_width": 96, "num_frames": 17, "train_fps": 16}
    build(root / "in", root / "data", model_path=model, preprocess_task="flf2v", compute_control="edges", **size)

    runs = {name: {"model_path": model, "train_batch_size": 2, **options} for name, options in RUNS.items()}
    on_ranks(2, *(settings_for(root / "data", root / name, sp_size=2, **options) for name, options in runs.items()))
    for name, options in runs.items():
        trained(root / "data", root / f"{name} alone", **options)
    return root


@pytest.mark.parametrize("name", RUNS)
def test_losses_gradients_and_updates_are_those_of_one_process(root, name):
    assert_same_update(root / name, root / f"{name} alone", root / "model")


def test_samples_are_those_of_one_process(root):
    def scores(name):
        videos = json.loads((root / name / "validation/step_3.json").read_text())["videos"]
        return [video["ssim_mean"] for video in videos]

    assert len(scores("lora")) == 2
    assert scores("lora") == pytest.approx(scores("lora alone"), abs=1e-4)
