"""What differs in LTX-2.5: its files, its text encoder, and its mark on the first latent frame."""

import json
import re
import shutil

import diffusers
import gguf
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.command_settings import GenerationSettings
from fastvideo_core.evaluation.generation import plan_generation
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.denoiser import Conditions
from fastvideo_core.models.families import open_model
from fastvideo_core.models.families.ltx2.configs import original_name
from fastvideo_core.models.loading import load_module
from fastvideo_core.models.location import ModelLocation
from fastvideo_core.sampling.record import SamplingRecord
from tests.support.comfyui import write_gguf
from tests.support.datasets import build
from tests.support.ltx2 import write_ltx2
from tests.support.media import write_sample
from tests.support.sharing import Exported
from tests.support.training import trained

CPU = torch.device("cpu")
WEIGHTS = "diffusion_pytorch_model.safetensors"
MARK = "keyframes_abs_pos_embedding"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Return a model in the published layout: its full transformer lies beside a distilled one."""
    folder = write_ltx2(tmp_path_factory.mktemp("ltx25") / "model", "2.5")
    shutil.copytree(folder / "transformer", folder / "transformer_full")
    weights = load_file(folder / "transformer" / WEIGHTS)
    save_file(weights | {MARK: torch.linspace(-1, 1, 24)[None]}, folder / "transformer_full" / WEIGHTS)
    diffusers.FlowMatchEulerDiscreteScheduler().save_pretrained(folder / "scheduler")  # the distilled one's: no shift
    index = json.loads((folder / "model_index.json").read_text())
    not_downloaded = {"prompt_enhancer": ["transformers", "Gemma4ForConditionalGeneration"]}
    (folder / "model_index.json").write_text(json.dumps(index | not_downloaded))
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return open_model(str(folder), Cache())


@pytest.fixture(scope="module")
def run(folder):
    root = folder.parent
    write_sample(root / "clips", "clip.mp4", "a red disc", count=9, height=64, width=64)
    build(root / "clips", root / "data", model_path=folder, max_height=64, max_width=64, num_frames=9, train_fps=16)
    trained(root / "data", root / "run", model_path=folder, lora_rank=2, max_train_steps=1)
    return root / "run"


@pytest.fixture
def transformer_file(folder, tmp_path):
    """Pack the model as Lightricks publishes it: Gemma's file holds its config, its tokenizer and the projection."""
    connectors = load_file(folder / "connectors" / WEIGHTS)
    connectors = {original_name(f"connectors.{name}"): weight for name, weight in connectors.items()}
    projection = {name: connectors.pop(name) for name in list(connectors) if name.startswith("text_")}
    gemma = load_file(folder / "text_encoder/model.safetensors")
    gemma = {re.sub(r"^.*language_model\.(model\.)?", "model.", name): weight for name, weight in gemma.items()}
    for file, name in (
        ("tokenizer.json", "tokenizer_json"),
        ("tokenizer_config.json", "hf_asset__tokenizer_config.json"),
    ):
        gemma[name] = torch.frombuffer(bytearray((folder / "tokenizer" / file).read_bytes()), dtype=torch.uint8)
    metadata = {"gemma_config": (folder / "text_encoder/config.json").read_text()}
    save_file(gemma | projection, tmp_path / "gemma4-12b-with-proj-ltx-2.5-bf16.safetensors", metadata)
    of_2_3 = {name: 2 * weight for name, weight in projection.items()} | {"larger": torch.zeros(100_000)}
    save_file(of_2_3, tmp_path / "ltx-2.3_text_projection_bf16.safetensors")

    tensors = load_file(folder / "transformer_full" / WEIGHTS)
    tensors = {original_name(name): weight for name, weight in tensors.items()} | connectors
    config = {"transformer": {"caption_channels": 16, "connector_attention_head_dim": 4}}
    path = tmp_path / "ltx-2.5-22b-dev-transformer-bf16.safetensors"
    save_file(tensors, path, {"config": json.dumps(config)})
    return path


def embedding(model):
    return model.family.text_encoder(model, "fp32", CPU).encode(["a red disc"])[0]


def test_an_export_is_made_from_the_full_transformer(folder, run):
    exported = diffusers.LTX2Pipeline.from_pretrained(run / "export").transformer
    assert_close(getattr(exported, MARK), load_file(folder / "transformer_full" / WEIGHTS)[MARK])


def test_the_model_and_its_export_have_the_full_transformers_scheduler(model, run):
    exported = diffusers.FlowMatchEulerDiscreteScheduler.from_pretrained(run / "export/scheduler")
    for scheduler in (model.family.scheduler(model, 4, 1024, CPU), exported):
        assert (scheduler.config.use_dynamic_shifting, scheduler.config.shift_terminal) == (True, 0.1)


def test_no_workflow_of_an_earlier_version_is_written(run):
    assert Exported(run).summary.workflow is None


def test_pictures_are_compressed_as_in_diffusers(model):
    assert model.geometry.picture_crf == diffusers.pipelines.ltx2.utils.LTX2_5_IMAGE_CRF


def test_a_prompt_gets_the_start_token_that_gemma_4s_tokenizer_leaves_out(folder, model, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "model")
    file = copy / "tokenizer/tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"post_processor": None}))
    assert_close(embedding(open_model(str(copy), Cache())), embedding(model))


@torch.no_grad()
def test_the_first_latent_frame_is_marked_as_in_ltx_core(model):
    transformer = load_module(model, "transformer", "fp32", CPU)
    latents = torch.randn(8, 2, 2, 2, generator=torch.Generator().manual_seed(0))
    text = torch.ones(3, 24)
    timestep = torch.tensor([700.0])
    expected = transformer(
        latents.flatten(1).T[None],
        torch.zeros(1, 1, 4),
        text[None],
        torch.zeros(1, 1, 8),
        timestep,
        **{"num_frames": 2, "height": 2, "width": 2, "audio_num_frames": 1, "isolate_modalities": True},
        video_keyframes_mask=torch.tensor([1, 1, 1, 1, 0, 0, 0, 0]).view(1, 8, 1),
    ).sample
    (ours,) = model.family.denoiser(transformer)([model.family.condition(model, latents, timestep, Conditions(text))])
    assert_close(ours.flatten(1).T[None], expected)


def test_single_files_encode_text_as_the_folder_does(folder, model, transformer_file):
    found = open_model(str(ModelLocation(str(transformer_file), {"vae": str(folder / "vae")})), Cache())
    assert_close(embedding(found), embedding(model))


def test_a_single_file_has_the_folders_transformer(folder, model, transformer_file):
    found = open_model(str(ModelLocation(str(transformer_file), {"vae": str(folder / "vae")})), Cache())
    assert_close(*(load_module(each, "transformer", "fp32", CPU).state_dict() for each in (found, model)))


def test_a_gguf_file_has_the_mark_without_its_first_dimension(folder, model, transformer_file):
    tensors = load_file(transformer_file)
    path = transformer_file.with_suffix(".gguf")
    with safe_open(transformer_file, "pt") as file:
        write_gguf(path, tensors | {MARK: tensors[MARK][0]}, gguf.GGMLQuantizationType.F32, file.metadata())
    found = open_model(str(ModelLocation(str(path), {"vae": str(folder / "vae")})), Cache())
    assert_close(*(load_module(each, "transformer", "fp32", CPU).state_dict() for each in (found, model)))


def sampling_under_name(name, folder, transformer_file, **options):
    """Return how a prompt is sampled once the transformer's file has this name."""
    path = transformer_file.rename(transformer_file.with_name(f"{name}.safetensors"))
    options |= {"model_path": path, "vae_path": folder / "vae", "prompt": "a disc", "with_audio": False}
    (request,) = plan_generation(GenerationSettings.parse(options | {"output_dir": path.parent / "out"})).requests
    return SamplingRecord.of(request.settings, request.model, request.case, None)


def test_a_distilled_file_takes_lightricks_noise_levels_without_guidance(folder, transformer_file, caplog):
    caplog.set_level("INFO")
    sampling = sampling_under_name("ltx-2.5-22b-distilled-transformer-bf16", folder, transformer_file)
    assert list(sampling.sigmas) == diffusers.pipelines.ltx2.utils.DISTILLED_SIGMA_VALUES
    assert sampling.guidance == 1
    assert "is a distilled model" in caplog.text


@pytest.mark.parametrize("options", [{"num_inference_steps": 4}, {"flow_shift": 3}], ids=["steps", "shift"])
def test_flags_replace_the_noise_levels_of_a_distilled_file(folder, transformer_file, options):
    sampling = sampling_under_name("ltx-distilled", folder, transformer_file, **options)
    assert not sampling.sigmas
    assert sampling.steps == options.get("num_inference_steps", 8)


def test_an_undistilled_file_keeps_its_guidance(folder, transformer_file):
    assert sampling_under_name("ltx-undistilled", folder, transformer_file).guidance == 3


def test_the_text_encoder_of_an_earlier_version_is_refused(folder, tmp_path):
    earlier = write_ltx2(tmp_path / "earlier", "2.3")
    with pytest.raises(RequestError, match="its architecture is Gemma 3, and the transformer needs Gemma 4"):
        open_model(str(ModelLocation(str(folder), {"text_encoder": str(earlier / "text_encoder")})), Cache())
