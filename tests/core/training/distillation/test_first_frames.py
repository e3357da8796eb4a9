"""Tests of students that are given a first frame: those of I2V and of TI2V."""

import shutil

import pytest
import torch
from diffusers import WanTransformer3DModel

from fastvideo_core import JudgingSettings, generate_from_prompts, open_dataset
from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.row_cases import judged_cases
from fastvideo_core.files.cache import Cache
from fastvideo_core.sampling.origins import open_trained
from fastvideo_core.training.data.loader import Batch
from fastvideo_core.training.network import sharding
from tests.support import reference
from tests.support.datasets import build
from tests.support.published import edit_json
from tests.support.sharing import Exported
from tests.support.trainers import trainer_of
from tests.support.training import assert_identical, settings_for, steps_of, trained

DMD = {"objective": "dmd", "student_every": 1, "max_train_steps": 2, "student_timesteps": "1000,500"}


@pytest.fixture(scope="module")
def ti2v(tmp_path_factory):
    folder = shutil.copytree(reference.T2V, tmp_path_factory.mktemp("ti2v") / "model")
    edit_json(folder / "model_index.json", expand_timesteps=True)
    return folder


@pytest.fixture(scope="module")
def ti2v_student(data, ti2v, tmp_path_factory):
    trained(data / "i2v", run := tmp_path_factory.mktemp("student"), **DMD, model_path=ti2v, lora_rank=2)
    return run


@pytest.fixture(scope="module")
def image(data):
    reference.picture(reference.frames(data / "in/0.mp4", 1)).save(data.parent / "first_frame.png")
    return data.parent / "first_frame.png"


@pytest.fixture
def first_frame_step(data, ti2v):
    """Return a TI2V distiller whose teacher is guided, an example with a first frame, and that frame's latents."""
    trainer = trainer_of(**DMD, model_path=ti2v, first_frame_rate=1, last_step_only=True, guidance_scale=3)
    trainer.objective.negative_text = torch.zeros(1, 32)
    row = open_dataset(str(data / "i2v"))[0]
    return trainer, trainer.objective.example(row, torch.Generator()), reference.normalised(row["vae_latent"][:, :1])


def calls_of(network):
    calls = []
    network.register_forward_pre_hook(lambda _, arguments: calls.append(arguments[0][0]))
    return calls


def test_every_network_gets_the_first_frame_clean_and_at_timestep_0(first_frame_step):
    trainer, example, first_frame = first_frame_step
    calls = [calls_of(network) for network in trainer.networks.values()]
    trainer.step(1, [Batch([example], torch.ones(1))])
    assert all(calls)
    for video in (video for network_calls in calls for video in network_calls):
        torch.testing.assert_close(video.latents[:, :1], first_frame)
        assert video.timesteps[0] == 0


def test_ti2v_student_gradient_is_dmds_on_the_generated_frames_alone(first_frame_step):
    trainer, example, _ = first_frame_step
    student_calls = calls_of(trainer.denoiser)
    critic_calls = calls_of(trainer.networks["critic"])
    trainer.accumulate(1, Batch([example], torch.ones(1)), lambda examples: trainer.students_losses(1, examples))

    stock = WanTransformer3DModel.from_pretrained(reference.T2V / "transformer")

    def generated_frames(video, text):
        timesteps = video.timesteps.repeat_interleave(4)  # one for each token
        velocity = stock(video.latents[None], timesteps[None], text[None]).sample[0]
        return (video.latents - timesteps.max() / 1000 * velocity)[:, 1:]

    sample = generated_frames(student_calls[-1], example.video.text)
    with torch.no_grad():
        fake = generated_frames(critic_calls[0], example.video.text)
        negative = generated_frames(critic_calls[0], torch.zeros(512, 32))
        real = negative + 3 * (fake - negative)  # the critic is still the teacher
        target = sample - (fake - real) / (sample - real).abs().mean()
    (0.5 * torch.nn.functional.mse_loss(sample, target)).backward()
    ours = {name: weight.grad for name, weight in sharding.named_weights(trainer.denoiser).items()}
    torch.testing.assert_close(ours, {name: each.grad for name, each in stock.named_parameters()}, atol=1e-5, rtol=1e-3)


def test_critics_loss_leaves_out_the_first_frame(first_frame_step):
    trainer, example, _ = first_frame_step
    velocity = example.target.clone()
    velocity[:, 0] += 5
    assert trainer.objective.loss(velocity, example) == 0


@pytest.mark.parametrize(("dataset", "kinds"), [("i2v", {0, 1}), ("t2v", {0})])
def test_ti2v_student_learns_with_and_without_first_frames_only_on_i2v_rows(data, ti2v, dataset, kinds):
    steps = steps_of(settings_for(data / dataset, "unused", **DMD | {"max_train_steps": 12}, model_path=ti2v))
    assert {example.given_frames for step in steps for example in step} == kinds


def test_ti2v_student_learns_videos_from_stills(ti2v, image, tmp_path):
    (tmp_path / "in").mkdir()
    shutil.copy(image, tmp_path / "in")
    build(tmp_path / "in", tmp_path / "data", model_path=ti2v, preprocess_task="i2v", default_caption="a disc")
    options = DMD | {"model_path": ti2v, "num_frames": 9, "first_frame_rate": 1}
    (example,), _ = steps_of(settings_for(tmp_path / "data", "unused", **options))
    assert example.target.shape[1] == 3
    assert example.given_frames == 1


def test_i2v_student_resumes_bit_for_bit(data, tmp_path):
    options = DMD | {"model_path": "tiny-i2v"}
    trained(data / "i2v", tmp_path / "straight", **options)
    for steps in (1, 2):
        trained(data / "i2v", tmp_path / "resumed", **options | {"max_train_steps": steps})
    assert_identical(tmp_path / "straight", tmp_path / "resumed")


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ("i2v", {"model_path": "tiny-i2v", "num_height": 64}, "size of each row's first frame"),
        ("i2v", {"model_path": "tiny-i2v", "num_frames": 13}, "encoded for a video of 9 frames"),
        ("i2v", {"num_frames": 1}, "only be their first frames"),
        ("text", {"first_frame_rate": 0.5}, "no first frames"),
        ("t2v", {"first_frame_rate": 0.5, "objective": "self_forcing"}, "from text alone"),
    ],
)
def test_rows_that_cannot_give_the_first_frame_are_refused(data, ti2v, tmp_path, dataset, options, message):
    with pytest.raises(RequestError, match=message):
        trained(data / dataset, tmp_path / "run", **DMD | {"model_path": ti2v} | options)
    assert not (tmp_path / "run").exists()


def test_shared_lora_of_a_ti2v_student_takes_an_image(ti2v_student, ti2v, image, tmp_path):
    (lora,) = Exported(ti2v_student).weights
    request = {"model_path": ti2v, "lora": lora, "prompt": "a", "height": 32, "width": 32, "num_frames": 9}
    videos = [
        generate_from_prompts(request | {"output_dir": tmp_path, "image": each}).videos[0] for each in (image, None)
    ]
    assert videos[0].video != videos[1].video


def test_ti2v_student_that_has_learned_from_text_alone_refuses_an_image(data, ti2v, image, tmp_path):
    trained(data / "text", tmp_path / "run", **DMD | {"max_train_steps": 1}, model_path=ti2v)
    with pytest.raises(RequestError, match="from text alone"):
        generate_from_prompts({"model_path": tmp_path / "run", "prompt": "a", "image": image, "output_dir": tmp_path})


def test_workflow_of_a_ti2v_student_loads_an_image(ti2v_student):
    assert len(Exported(ti2v_student).widgets("LoadImage")) == 1


def test_ti2v_student_is_judged_with_and_without_first_frames(ti2v_student):
    settings = JudgingSettings(model_path=str(ti2v_student), output_dir="unused")
    cases = judged_cases(settings, open_trained(str(ti2v_student), Cache()))
    assert [case.has_pictures for case in cases] == [True, False, True]


def test_judge_refuses_a_keyframe_for_a_student_that_is_judged_on_its_rows(ti2v_student, image):
    settings = JudgingSettings.parse({"model_path": ti2v_student, "output_dir": "unused", "keyframe": f"{image}:3"})
    with pytest.raises(RequestError, match="Leave out --keyframe"):
        judged_cases(settings, open_trained(str(ti2v_student), Cache()))
