"""Weight files that lie in a repository, and that no library loads."""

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
TEXT = ("tokenizer", "text_encoder")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """The tiny model, with its text encoder in shards."""
    folder = shutil.copytree(reference.T2V, tmp_path_factory.mktemp("unused") / "plain")
    encoder = transformers.UMT5EncoderModel.from_pretrained(folder / "text_encoder")
    shutil.rmtree(folder / "text_encoder")
    encoder.save_pretrained(folder / "text_encoder", max_shard_size=2 * encoder.num_parameters())
    assert (folder / "text_encoder/model.safetensors.index.json").exists()
    return folder


@pytest.fixture(scope="module")
def cluttered(plain):
    folder = shutil.copytree(plain, plain.with_name("cluttered"))
    for name in UNUSED:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    return folder


@pytest.fixture(scope="module")
def earlier(cluttered):
    """A dataset that was built when every file of an encoder was part of its key."""
    root = cluttered.parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Model, "identity", lambda _, *components, **__: key_of_all_files(cluttered, components))
        build(sidecar_folder(root / "clips", 2), root / "earlier", model_path=cluttered)
    return root / "earlier"


@pytest.fixture(scope="module")
def export(cluttered, earlier):
    trained(earlier, cluttered.parent / "run", model_path=cluttered, max_train_steps=1)
    return cluttered.parent / "run/export"


def key_of_all_files(folder, components):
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


def test_they_are_not_downloaded(plain, cluttered, bucket, tmp_path):
    fs, path = filesystem(bucket)
    fs.put(f"{cluttered}/", path, recursive=True)
    model = open_model(bucket, Cache(str(tmp_path)))
    model.identity(*TEXT, "vae")
    downloaded = files_in(model.fetch(model.files))
    assert downloaded.isdisjoint(UNUSED)
    assert downloaded >= {name for name in files_in(plain) if name.endswith(".safetensors")}


def test_an_encoder_is_the_same_without_them(plain, cluttered):
    assert open_model(str(cluttered), Cache()).identity(*TEXT) == key_of_all_files(plain, TEXT)


def test_a_transformer_keeps_the_key_by_which_runs_resume(cluttered):
    assert open_model(str(cluttered), Cache()).identity("transformer") == key_of_all_files(cluttered, ["transformer"])


def test_they_are_not_exported(export):
    assert files_in(export).isdisjoint(UNUSED)


def test_a_dataset_whose_keys_counted_them_is_extended_without_encoding_its_rows_again(cluttered, earlier, tmp_path):
    clips = earlier.with_name("clips")
    dataset = shutil.copytree(earlier, tmp_path / "data")
    write_sample(clips, "new.mp4", "a new clip")
    summary = build(clips, dataset, model_path=cluttered)
    assert summary["reused"] == 2
    assert summary["written"] == 1
    assert open_dataset(dataset).recipe["weights"] == open_dataset(earlier).recipe["weights"]


def test_such_a_dataset_trains_an_export_that_lacks_them(earlier, export, tmp_path):
    assert trained(earlier, tmp_path, model_path=export, max_train_steps=1)


def test_such_a_dataset_is_still_refused_by_another_encoder(cluttered, earlier, tmp_path):
    other = shutil.copytree(cluttered, tmp_path / "other")
    shard = max((other / "text_encoder").glob("model-00002-*"))
    content = bytearray(shard.read_bytes())
    content[-4] ^= 1
    shard.write_bytes(content)
    with pytest.raises(RequestError, match="are from another"):
        trained(earlier, tmp_path / "run", model_path=other)
