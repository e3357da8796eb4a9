"""Tests that weight files which no library loads, such as fp16 duplicates, are ignored."""

import hashlib
import json
import shutil

import pytest
import transformers

from fastvideo_core import open_dataset
from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.locations import filesystem
from fastvideo_core.keys import key_of
from fastvideo_core.models.families import open_model
from fastvideo_core.models.model import Model
from tests.support import reference
from tests.support.datasets import build
from tests.support.media import sidecar_folder, write_sample
from tests.support.training import trained

UNUSED = (
    "text_encoder/diffusion_pytorch_model-00001-of-00002.safetensors",
    "text_encoder/diffusion_pytorch_model-00002-of-00002.safetensors",
    "text_encoder/diffusion_pytorch_model.safetensors.index.json",
    "text_encoder/model-00001-of-00099.safetensors",
    "text_encoder/model.fp16.safetensors",
    "text_encoder/model.safetensors.index.fp16.json",
    "transformer/diffusion_pytorch_model.bf16.safetensors",
    "vae/old/diffusion_pytorch_model.safetensors",
)
TEXT_COMPONENTS = ("tokenizer", "text_encoder")


@pytest.fixture(scope="module")
def clean_model(tmp_path_factory):
    """The tiny model, with its text encoder in shards."""
    folder = shutil.copytree(reference.T2V, tmp_path_factory.mktemp("unused") / "plain")
    encoder = transformers.UMT5EncoderModel.from_pretrained(folder / "text_encoder")
    shutil.rmtree(folder / "text_encoder")
    encoder.save_pretrained(folder / "text_encoder", max_shard_size=2 * encoder.num_parameters())
    assert (folder / "text_encoder/model.safetensors.index.json").exists()
    return folder


@pytest.fixture(scope="module")
def cluttered_model(clean_model):
    """Return a copy of the clean model with the UNUSED files added."""
    folder = shutil.copytree(clean_model, clean_model.with_name("cluttered"))
    for name in UNUSED:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    return folder


@pytest.fixture(scope="module")
def legacy_dataset(cluttered_model):
    """A dataset that was built when every file of an encoder was part of its key."""
    root = cluttered_model.parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Model, "identity", lambda _, *components, **__: key_of_all_files(cluttered_model, components))
        build(sidecar_folder(root / "clips", 2), root / "earlier", model_path=cluttered_model)
    return root / "earlier"


@pytest.fixture(scope="module")
def export(cluttered_model, legacy_dataset):
    trained(legacy_dataset, cluttered_model.parent / "run", model_path=cluttered_model, max_train_steps=1)
    return cluttered_model.parent / "run/export"


def key_of_all_files(folder, components):
    """Compute a model identity as earlier releases did, hashing unused files too."""
    parts = []
    for component in components:
        config_file = folder / component / "config.json"
        config = json.loads(config_file.read_text()) if config_file.exists() else {}
        settings = {key: value for key, value in config.items() if key[0] != "_" and not key.endswith("_version")}
        names = sorted(str(path) for path in (folder / component).rglob("*") if path.is_file())
        keyed = [folder / name for name in names if not name.endswith(("/config.json", ".index.json"))]
        parts.append([settings, [hashlib.sha256(path.read_bytes()).hexdigest() for path in keyed]])
    return key_of(parts)


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_unused_files_are_not_downloaded(clean_model, cluttered_model, bucket, tmp_path):
    fs, path = filesystem(bucket)
    fs.put(f"{cluttered_model}/", path, recursive=True)
    model = open_model(bucket, Cache(str(tmp_path)))
    model.identity(*TEXT_COMPONENTS, "vae")
    downloaded = files_in(model.fetch(model.files))
    assert downloaded.isdisjoint(UNUSED)
    assert downloaded >= {name for name in files_in(clean_model) if name.endswith(".safetensors")}


def test_encoder_identity_ignores_unused_files(clean_model, cluttered_model):
    assert open_model(str(cluttered_model), Cache()).identity(*TEXT_COMPONENTS) == key_of_all_files(
        clean_model, TEXT_COMPONENTS
    )


def test_transformer_identity_still_includes_unused_files_so_that_old_runs_resume(cluttered_model):
    assert open_model(str(cluttered_model), Cache()).identity("transformer") == key_of_all_files(
        cluttered_model, ["transformer"]
    )


def test_unused_files_are_not_exported(export):
    assert files_in(export).isdisjoint(UNUSED)


def test_legacy_dataset_is_extended_without_encoding_its_rows_again(cluttered_model, legacy_dataset, tmp_path):
    clips = legacy_dataset.with_name("clips")
    dataset = shutil.copytree(legacy_dataset, tmp_path / "data")
    write_sample(clips, "new.mp4", "a new clip")
    summary = build(clips, dataset, model_path=cluttered_model)
    assert summary["reused"] == 2
    assert summary["written"] == 1
    assert open_dataset(dataset).recipe["weights"] == open_dataset(legacy_dataset).recipe["weights"]


def test_legacy_dataset_can_train_an_export_that_lacks_the_unused_files(legacy_dataset, export, tmp_path):
    assert trained(legacy_dataset, tmp_path, model_path=export, max_train_steps=1)


def test_legacy_dataset_is_still_refused_with_a_different_encoder(cluttered_model, legacy_dataset, tmp_path):
    other = shutil.copytree(cluttered_model, tmp_path / "other")
    shard = max((other / "text_encoder").glob("model-00002-*"))
    content = bytearray(shard.read_bytes())
    content[-4] ^= 1
    shard.write_bytes(content)
    with pytest.raises(RequestError, match="are from another"):
        trained(legacy_dataset, tmp_path / "run", model_path=other)
