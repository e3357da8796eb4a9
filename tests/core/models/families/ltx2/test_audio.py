"""Tests LTX-2's sound from clips to generated files. tests/peers compares its numbers with the makers' code."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from benchmarks.published import write_configs
from fastvideo_core import compare_snapshots, generate_from_prompts, open_dataset
from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.validation import plan_validation
from fastvideo_core.files.cache import Cache
from fastvideo_core.media.decoder import Decoders
from fastvideo_core.models.families import open_model
from fastvideo_core.models.families.ltx2.audio_codec import log_mel_spectrogram
from fastvideo_core.models.families.ltx2.encoders import GemmaEncoder
from fastvideo_core.models.loading import empty_transformer
from fastvideo_core.models.lora.files import COMFYUI_FILE, DIFFUSERS_FILE
from fastvideo_core.preflight.init.config import write_first_config
from fastvideo_core.preflight.settings import InitSettings
from fastvideo_core.report.page import write_report
from fastvideo_core.report.settings import ReportSettings
from fastvideo_core.sampling.origins import open_trained
from fastvideo_core.sampling.video_settings import ValidationSettings
from fastvideo_core.training.data.datasets import TrainingData
from tests.support.datasets import begun, build, screened
from tests.support.ltx2 import write_ltx2
from tests.support.media import write_sample
from tests.support.sharing import Exported
from tests.support.sound import sound_of, write_clip
from tests.support.training import (
    assert_identical,
    assert_same_update,
    crashed_in_step,
    forecast,
    on_ranks,
    settings_for,
    trained,
    weights,
)

SIZE = {"max_height": 64, "max_width": 64, "num_frames": 17, "train_fps": 16}
SMALL_VIDEO = {"prompt": "a disc", "height": 64, "width": 64, "num_frames": 17, "fps": 16, "num_inference_steps": 2}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Return a folder with a model, and a dataset: two clips with sound, a muted one, and one without a track."""
    root = tmp_path_factory.mktemp("audio")
    write_clip(root / "in/early.mp4", 1.5, flash=0.25, caption="a red disc")
    write_clip(root / "in/late.mp4", 1.5, flash=0.75, caption="a blue disc")
    write_clip(root / "in/muted.mp4", 1.5, level=0, caption="a red disc")
    write_sample(root / "in", "trackless.mp4", "a red disc", count=17, height=64, width=64)
    build(root / "in", root / "data", model_path=write_ltx2(root / "model"), **SIZE)
    return root


def rows_of(dataset):
    return {row["file_name"].removesuffix(".mp4"): row for row in open_dataset(dataset)}


def built(root, output, source=None, **options):
    return build(source or root / "in", output, model_path=root / "model", **SIZE | options)


def train(root, output, data=None, **options):
    return trained(data or root / "data", output, model_path=root / "model", **options)


def example_of(root, name, **options):
    model = open_model(str(root / "model"), Cache()).with_audio(True)
    objective = TrainingData(settings_for(root / "data", "unused", model_path=model.name, **options), model).objective
    objective = objective.prepared(torch.device("cpu"))
    return objective, objective.example(rows_of(root / "data")[name], torch.Generator().manual_seed(0))


def test_a_row_has_25_audio_tokens_for_each_second(root):
    assert rows_of(root / "data")["early"]["audio_latent"].shape == (27, 4)


def test_the_spectrogram_is_torchaudios():
    """The values are from Lightricks' AudioProcessor, on torchaudio 2.11.1."""
    times = torch.arange(1600, dtype=torch.float64) / 16_000
    sweep = torch.sin(2 * torch.pi * 40_000 * times**2).float().expand(2, -1)
    mel = log_mel_spectrogram(sweep, rate=16_000, hop=160, bins=64)
    assert mel.shape == (2, 11, 64)
    assert mel[0, [0, 0, 5, 5, 10], [0, 30, 30, 50, 63]].tolist() == pytest.approx(
        [0.8228, -0.2765, -4.1079, 0.5885, 0.7492], abs=1e-3
    )


def test_a_clip_without_a_track_stores_nothing_for_sound(root):
    row = rows_of(root / "data")["trackless"]
    assert row["audio_latent"] is None
    assert row["audio_text_embedding"] is None


def test_one_pass_of_gemma_gives_both_embeddings_of_a_caption(root, tmp_path):
    with mock.patch.object(GemmaEncoder, "_run_gemma", autospec=True, side_effect=GemmaEncoder._run_gemma) as passes:
        built(root, tmp_path)
    assert sorted(call.args[1] for call in passes.call_args_list) == ["a blue disc", "a red disc"]


def test_an_abandoned_run_without_sound_does_not_cost_a_dataset_its_sound(root, tmp_path):
    data = shutil.copytree(root / "data", tmp_path / "data")
    with begun(root / "in", data, model_path=root / "model", with_audio=False, **SIZE):
        pass
    built(root, data)
    assert rows_of(data)["early"].get("audio_latent") is not None


def test_a_dataset_that_switches_from_a_model_without_sound_stores_sound(root, tmp_path):
    build(root / "in", tmp_path)
    assert built(root, tmp_path, force=True)["encoded"].get("audio") == 3


def test_unreadable_sound_does_not_cost_a_clip_its_stored_latents(root, tmp_path):
    path = write_clip(tmp_path / "in/clip.mkv", 1.5, codec="ac3", caption="a disc")
    path.write_bytes(path.read_bytes().replace(b"A_AC3", b"A_XYZ"))
    arguments = root, tmp_path / "data", tmp_path / "in"
    built(*arguments, with_audio=False)
    assert built(*arguments, with_audio=True)["rejections"] == {"bad_sound": 1}
    assert built(*arguments, with_audio=False)["encoded"]["vae"] == 0


def test_a_dataset_gains_sound_without_decoding_or_encoding_its_pictures_again(root, tmp_path, monkeypatch):
    built(root, tmp_path, with_audio=False)
    monkeypatch.delattr(Decoders, "decode")
    encoded = built(root, tmp_path, with_audio=True)["encoded"]
    assert encoded["vae"] == 0
    assert encoded["audio"] == 3
    assert rows_of(tmp_path)["late"]["audio_latent"].equal(rows_of(root / "data")["late"]["audio_latent"])


def test_sound_is_reused_after_a_rename_and_at_another_size(root, tmp_path):
    write_clip(tmp_path / "in/clip.mp4", 1.5, side=96, caption="a disc")
    built(root, tmp_path / "data", tmp_path / "in")
    for file in list((tmp_path / "in").iterdir()):
        file.rename(file.with_stem("renamed"))
    encoded = built(root, tmp_path / "data", tmp_path / "in", max_height=96, max_width=96, force=True)["encoded"]
    assert encoded["vae"] == 1
    assert not encoded.get("audio")


def test_a_dataset_of_silent_clips_stores_the_sound_of_a_later_clip(root, tmp_path):
    write_sample(tmp_path / "in", "trackless.mp4", "a disc", count=17, height=64, width=64)
    built(root, tmp_path / "data", tmp_path / "in")
    write_clip(tmp_path / "in/loud.mp4", 1.5, caption="a disc")
    assert built(root, tmp_path / "data", tmp_path / "in")["encoded"]["vae"] == 1
    train(root, tmp_path / "run", tmp_path / "data", lora_rank=2, max_train_steps=2)
    assert json.loads((tmp_path / "run/train_settings.json").read_text())["with_audio"]


def test_a_range_of_a_table_has_the_sound_of_that_range(root, tmp_path):
    """Curation writes such a table, and cuts no files."""
    write_clip(tmp_path / "in/long.mov", 4, flash=2.5, codec="pcm_s16le")
    write_clip(tmp_path / "in/cut.mov", 1.5, flash=0.5, codec="pcm_s16le")
    (tmp_path / "in/clips.csv").write_text("path,caption,start,end\nlong.mov,a disc,2,3.5\ncut.mov,a disc,0,1.5\n")
    built(root, tmp_path / "data", tmp_path / "in/clips.csv")
    ranged, cut = (row["audio_latent"] for row in open_dataset(tmp_path / "data"))
    assert ranged.any()
    torch.testing.assert_close(ranged, cut, atol=1e-2, rtol=0)


def test_a_run_without_sound_resumes_exactly_although_its_clips_have_some(root, tmp_path):
    built(root, tmp_path / "data", with_audio=False)
    train(root, tmp_path / "whole", root / "data", with_audio=False)
    with crashed_in_step(3):
        train(root, tmp_path / "resumed", tmp_path / "data", checkpointing_steps=2)
    summary = built(root, tmp_path / "data")
    assert any("--with-audio adds it" in warning for warning in summary["warnings"])
    train(root, tmp_path / "resumed", tmp_path / "data", checkpointing_steps=2)
    assert_identical(tmp_path / "whole", tmp_path / "resumed")


def test_a_run_with_and_without_sound_in_its_clips_resumes_exactly(root, tmp_path):
    train(root, tmp_path / "whole", max_train_steps=6)
    with crashed_in_step(5):
        train(root, tmp_path / "resumed", max_train_steps=6, checkpointing_steps=4)
    train(root, tmp_path / "resumed", max_train_steps=6, checkpointing_steps=4)
    assert_identical(tmp_path / "whole", tmp_path / "resumed")


@pytest.mark.parametrize("name", ["muted", "trackless"])
def test_a_clip_without_sound_has_no_audio_loss(root, name):
    objective, example = example_of(root, name)
    assert example.video.audio is None
    assert objective.loss(example.target + 1, example) == pytest.approx(1)


def test_the_loss_adds_the_audios_mean_error_to_the_videos(root):
    objective, example = example_of(root, "early")
    prediction = torch.cat([example.target.flatten() + 1, example.audio_target.flatten() + 2])
    assert objective.loss(prediction, example) == pytest.approx(1 + 4)


def test_the_audios_target_leads_from_its_input_to_the_stored_latents(root):
    _, example = example_of(root, "early")
    clean = example.video.audio - example.video.timesteps / 1000 * example.audio_target
    torch.testing.assert_close(clean, rows_of(root / "data")["early"]["audio_latent"])


def test_shortened_samples_lose_their_sound_at_the_same_time(root):
    _, example = example_of(root, "early", num_latent_t=2)
    assert len(example.video.audio) == 14  # 9 frames at 16 fps


def test_a_dropped_caption_is_dropped_for_the_audio_too(root):
    first, second = (example_of(root, name, training_cfg_rate=1)[1].video.text for name in ("early", "late"))
    assert first.shape == (1024, 32)
    assert first.equal(second)


def test_a_full_fine_tune_trains_the_audio_branch(root, tmp_path):
    train(root, tmp_path, max_train_steps=4, weight_decay=0)
    before, after = weights(root / "model"), weights(tmp_path / "export")
    assert [name for name in before if before[name].equal(after[name])] == []


@pytest.fixture(scope="module")
def lora_run(root):
    sampling = {"validation_prompts": ["a disc"], "validation_sampling_steps": 1, "num_height": 64, "num_width": 64}
    train(root, root / "lora", lora_rank=2, max_train_steps=4, held_out_samples=1, num_frames=17, **sampling)
    return root / "lora"


@pytest.mark.parametrize("file", [DIFFUSERS_FILE, COMFYUI_FILE])
def test_a_lora_changes_all_six_attentions(lora_run, file):
    tensors = load_file(lora_run / "export" / file)
    changed = {name.split(".")[3] for name, tensor in tensors.items() if "lora_B" in name and tensor.any()}
    assert changed == {"attn1", "attn2", "audio_attn1", "audio_attn2", "audio_to_video_attn", "video_to_audio_attn"}


def test_a_runs_samples_have_sound(lora_run):
    samples, _ = sound_of(str(next(lora_run.glob("validation/*.mp4"))))
    assert samples.any()


def test_a_comparisons_page_offers_the_sound(lora_run):
    compare_snapshots({"run": lora_run})
    write_report(str(lora_run), ReportSettings())
    videos = (lora_run / "report.html").read_text().split("<video ")[1:]
    assert len(videos) >= 3
    for video in videos:
        tag, _, after = video.partition("</video>")
        assert " controls" in tag or after.lstrip().startswith('<button type="button" class="sound"')


@pytest.fixture(scope="module")
def silent_run(root):
    options = {"lora_rank": 2, "max_train_steps": 1, "held_out_samples": 1, "export_adapter_only": True}
    train(root, root / "silent", with_audio=False, **options)
    return root / "silent"


def test_validation_has_sound_if_the_run_had(lora_run, silent_run, tmp_path):
    def has_sound(run, **flags):
        settings = ValidationSettings.parse({"model_path": run / "export", "output_dir": tmp_path} | flags)
        return plan_validation(settings, open_trained(settings.model_path, Cache())).requests[0].model.uses_audio

    assert [has_sound(lora_run), has_sound(silent_run), has_sound(silent_run, with_audio=True)] == [True, False, True]


def test_sound_is_sampled_only_on_request_and_never_scored_for_a_run_without_it(silent_run, tmp_path):
    settings = SMALL_VIDEO | {"run": silent_run, "num_inference_steps": 1, "guidance_scale": 1}
    plain = compare_snapshots(settings | {"output_dir": tmp_path / "plain"})
    loud = compare_snapshots(settings | {"output_dir": tmp_path / "loud", "with_audio": True})
    assert sound_of(plain.cells[0].video) is None
    assert sound_of(loud.cells[0].video)[0].any()
    assert loud.held_out_loss == plain.held_out_loss != {}


def test_a_run_with_sound_has_the_same_loss_if_its_videos_have_none(lora_run, tmp_path):
    settings = {"run": lora_run, "guidance_scale": 1, "output_dir": tmp_path / "loud"}
    silent = compare_snapshots(settings | {"output_dir": tmp_path / "silent", "with_audio": False})
    assert silent.held_out_loss == compare_snapshots(settings).held_out_loss != {}


def test_an_initial_lora_with_sound_asks_for_sound(root, lora_run, tmp_path):
    with pytest.raises(RequestError, match="so give --with-audio and a dataset that has sound"):
        train(root, tmp_path, init_lora=str(lora_run / "export" / DIFFUSERS_FILE), with_audio=False)


def test_shared_samples_keep_their_sound(lora_run):
    exported = Exported(lora_run)
    shared, _ = sound_of(str(exported.folder / exported.summary.samples[0]))
    originals = (sound_of(str(file))[0] for file in lora_run.rglob("*.mp4"))
    assert any(np.array_equal(shared, original) for original in originals)


def test_a_datasets_page_offers_the_sound_of_the_rows_that_have_some(root, tmp_path):
    write_report(str(root / "data"), ReportSettings(output_file=tmp_path / "page.html"))
    videos = (tmp_path / "page.html").read_text().split("<video ")[1:]
    assert sorted(" controls" in video.partition(">")[0] for video in videos) == [False, False, True, True]


def test_a_lora_with_sound_trains_on_rounded_blocks_in_bfloat16(root, tmp_path):
    options = {"base_precision": "fp8", "mixed_precision": "bf16", "gradient_checkpointing": True}
    train(root, tmp_path, lora_rank=2, max_train_steps=4, export_adapter_only=True, **options)
    assert all(tensor.any() for tensor in load_file(tmp_path / "export" / COMFYUI_FILE).values())


def test_a_column_of_sound_files_gets_a_notice(root, tmp_path):
    table = tmp_path / "clips.json"
    table.write_text(json.dumps([{"video": str(root / "in/early.mp4"), "caption": "a disc", "audio": "early.wav"}]))
    warnings = screened(table, tmp_path / "data", model_path=root / "model", **SIZE).screened.warnings
    assert "sound is read only from a clip's own track" in " ".join(warnings)


@pytest.mark.parametrize("do_audio", [True, False])
def test_an_ai_toolkit_job_decides_whether_sound_is_stored(root, tmp_path, do_audio):
    dataset = {"folder_path": str(root / "in"), "num_frames": 17, "do_audio": do_audio}
    (tmp_path / "job.json").write_text(
        json.dumps({"job": "extension", "config": {"process": [{"datasets": [dataset]}]}})
    )
    recipe = screened(tmp_path / "job.json", tmp_path / "data", model_path=root / "model", **SIZE).recipe
    assert recipe.has("audio_latent") == do_audio


def test_a_generated_file_has_sound_unless_that_is_turned_off(root, tmp_path):
    settings = SMALL_VIDEO | {"model_path": root / "model", "output_dir": tmp_path}
    (loud,) = generate_from_prompts(settings).videos
    (silent,) = generate_from_prompts(settings | {"with_audio": False}).videos
    samples, rate = sound_of(loud.video)
    assert samples.any()
    assert samples.shape[1] / rate == pytest.approx(17 / 16, abs=0.05)
    assert sound_of(silent.video) is None


def test_a_model_without_its_vocoder_refuses_sound(root, tmp_path):
    shutil.copytree(root / "model", tmp_path / "model", ignore=shutil.ignore_patterns("vocoder"))
    with pytest.raises(RequestError, match="lacks its audio_vae or vocoder"):
        screened(root / "in", root / "data", model_path=tmp_path / "model", **SIZE)


def test_wan_refuses_sound(root, tmp_path):
    with pytest.raises(RequestError, match="Wan makes no sound"):
        screened(root / "in", tmp_path, with_audio=True)
    with pytest.raises(RequestError, match="Wan makes no sound"):
        generate_from_prompts({"model_path": "tiny", "prompt": "a disc", "output_dir": tmp_path, "with_audio": True})


def test_sound_is_refused_for_clips_that_have_none(root, tmp_path):
    write_sample(tmp_path / "in", "trackless.mp4", "a disc", count=17, height=64, width=64)
    with pytest.raises(RequestError, match="None of the input's clips has a sound track"):
        built(root, tmp_path / "data", tmp_path / "in", with_audio=True)
    built(root, tmp_path / "data", tmp_path / "in")
    with pytest.raises(RequestError, match="No dataset has sound"):
        train(root, tmp_path / "run", tmp_path / "data", with_audio=True)
    with pytest.raises(RequestError, match="--lora-layers audio names no layer"):
        train(root, tmp_path / "run", tmp_path / "data", lora_layers="audio")


def test_a_run_cannot_go_on_without_its_sound(root, lora_run):
    same = {"lora_rank": 2, "held_out_samples": 1}
    with pytest.raises(RequestError, match="--with-audio was True"):
        train(root, lora_run, **same, max_train_steps=9, with_audio=False, on_change="continue")


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return write_configs("LTX-2", tmp_path_factory.mktemp("published") / "model")


def test_the_counted_weights_include_the_audio_branch(published):
    model = open_model(str(published), Cache()).with_audio(True)
    denoiser = model.family.denoiser(empty_transformer(model, "transformer"))
    counted = model.family.transformer_size(model).total
    assert counted == pytest.approx(sum(weight.numel() for weight in denoiser.parameters()), rel=1e-3)


def test_the_memory_plan_grows_by_at_least_the_audio_weights(published, tmp_path):
    options = {"model_path": published, "lora_rank": 32, "gpu_memory": 141, "gradient_checkpointing": True}
    loud, silent = (
        forecast(settings_for(tmp_path / "none", tmp_path, with_audio=wanted, **options))["memory_bytes"]
        for wanted in (True, False)
    )
    assert loud - silent > 2 * 5.6e9


@pytest.mark.slow
def test_init_plans_for_the_sound_of_the_clips(published, tmp_path):
    write_clip(tmp_path / "loud/clip.mp4", 2, caption="a disc")
    write_sample(tmp_path / "silent", "clip.mp4", "a disc", count=32, height=64, width=64)
    configs = {}
    for name in ("loud", "silent"):
        settings = {
            "model_path": published,
            "output_file": tmp_path / f"{name}.yaml",
            "gpu_memory": 24,
            "host_memory": 32,
        }
        write_first_config(str(tmp_path / name), InitSettings.parse(settings))
        configs[name] = (tmp_path / f"{name}.yaml").read_text()
    assert "sound is trained too" in configs["loud"]
    assert "sound" not in configs["silent"].replace(str(tmp_path), "")


@pytest.mark.slow
def test_two_ranks_match_one_although_only_some_clips_have_sound(root, tmp_path):
    kinds = {
        "full": {"gradient_checkpointing": True},
        "lora": {"lora_rank": 2},
        "split": {"sp_size": 2, "train_batch_size": 2},
    }
    model = {"model_path": root / "model"}
    on_ranks(2, *(settings_for(root / "data", tmp_path / name, **model, **options) for name, options in kinds.items()))
    for name, options in kinds.items():
        train(root, tmp_path / f"{name} alone", **options | {"sp_size": 1, "train_batch_size": 2})
        assert_same_update(tmp_path / name, tmp_path / f"{name} alone", root / "model")
