"""Which step `fvflow export` takes, and how it names and keeps its files."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from fastvideo_core import compare_snapshots, export_run
from fastvideo_core.errors import RequestError
from fastvideo_core.files.storage import Storage
from fastvideo_core.training.chosen_step import Steps, write_chosen_step
from flows.cli import main
from tests.support.manual import PROJECT
from tests.support.sharing import Exported
from tests.support.training import trained


def test_command_writes_the_newest_step_into_the_run(run, capsys):
    assert main(["export", str(run), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["weights"] == ["cat_step2.safetensors"]
    names = {path.name for path in (run / "share/cat_step2").iterdir() if not path.name.startswith(".")}
    assert names == {"cat_step2.safetensors", "cat_step2_workflow.json", "README.md", "samples"}


def test_step_that_compare_chose_is_the_default(run):
    write_chosen_step(str(run), Steps(1, 1))
    assert Exported(run).summary.weights == ["cat_step1.safetensors"]


def test_snapshot_of_an_abandoned_attempt_is_not_the_newest(run):
    abandoned = shutil.copytree(run / "export-1", run / "export-3") / "fvflow.json"
    abandoned.write_text(json.dumps(json.loads(abandoned.read_text()) | {"steps": 3}))
    assert Exported(run).summary.step == "2"


def test_former_last_step_of_an_extended_run_can_still_be_exported(home, tmp_path):
    trained(home / "holiday-rows", tmp_path / "run", lora_rank=2, max_train_steps=1)
    before = Exported(tmp_path / "run", output_dir=tmp_path / "before").contents()
    trained(home / "holiday-rows", tmp_path / "run", lora_rank=2, max_train_steps=2)
    assert Exported(tmp_path / "run", step=1, output_dir=tmp_path / "after").contents() == before


def test_given_step_outranks_the_chosen_one(run):
    write_chosen_step(str(run), Steps(1, 1))
    assert Exported(run, step=2).summary.step == "2"


def test_pair_takes_each_expert_at_its_own_step(pair_run):
    exported = Exported(pair_run, step="high=2,low=1")
    assert exported.summary.weights == ["dog_step2_high_noise.safetensors", "dog_step1_low_noise.safetensors"]
    snapshot = json.loads((pair_run / "low/export-1/fvflow.json").read_text())
    assert json.loads(exported.header(1)["fvflow"])["weights_checksum"] == snapshot["weights_checksum"]


def test_one_expert_of_a_pair_is_named_after_the_pair(pair_run):
    assert Exported(pair_run / "low").summary.weights == ["dog_step2_low_noise.safetensors"]


def test_pair_whose_second_expert_has_not_begun_is_refused_with_a_remedy_that_works(pair_run):
    for name in ("low", "export"):
        shutil.rmtree(pair_run / name)
    with pytest.raises(RequestError, match=f"or give {pair_run}/high for the high-noise expert alone"):
        Exported(pair_run)
    assert Exported(pair_run / "high").summary.weights[0].endswith("_step2_high_noise.safetensors")


def test_unfinished_run_exports_its_newest_snapshot(run, caplog):
    for name in ("export", "export-2"):
        shutil.rmtree(run / name, ignore_errors=True)
    (run / "summary.json").unlink()
    assert Exported(run).summary.step == "1"
    assert "The run is unfinished" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": 5}, "has no snapshot of step 5. Choose from 1, 2."),
        ({"step": "high=1,low=2"}, "trained one transformer"),
        ({"step": "best"}, "write a step as 500"),
        ({"name": "../"}, "Give another --name"),
        ({"public": True}, "Give --push-to"),
        ({"push_to": "cat"}, "as owner/name"),
        ({"model_path": "tiny-i2v"}, "its weights differ"),
    ],
)
def test_wrong_request_is_refused_before_anything_is_written(run, options, message):
    with pytest.raises(RequestError, match=message):
        Exported(run, **options)
    assert not (run / "share").exists()


def test_snapshot_folder_is_refused_as_a_run(run):
    with pytest.raises(RequestError, match="choose a snapshot with --step"):
        Exported(run / "export-1")


def test_pipelines_training_is_named_after_the_pipeline(run, tmp_path):
    (tmp_path / "fox/dataset").mkdir(parents=True)
    run.rename(tmp_path / "fox/train")
    assert Exported(tmp_path / "fox/train").summary.weights == ["fox_step2.safetensors"]


def test_run_is_never_named_after_the_home_folder(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "dataset").mkdir()
    assert Exported(run.rename(tmp_path / "train")).summary.weights == ["train_step2.safetensors"]


def test_name_is_reduced_to_what_a_file_name_may_hold(run):
    assert Exported(run, name="../My cat: 猫?").summary.weights == ["My_cat_猫_step2.safetensors"]


def test_second_export_writes_nothing(run):
    Exported(run)
    assert Exported(run).summary.written == []


def test_deleted_file_is_written_again_with_the_same_bytes(run):
    first = Exported(run)
    before = first.contents()
    first.weights[0].unlink()
    assert Exported(run).contents() == before


def test_edited_card_is_kept_when_another_step_goes_into_its_folder(run, tmp_path):
    Exported(run, step=1, output_dir=tmp_path / "out")
    (tmp_path / "out/README.md").write_text("my own words")
    second = Exported(run, step=2, output_dir=tmp_path / "out")
    assert (tmp_path / "out/README.md").read_text() == "my own words"
    assert "README.md has been edited, and is kept" in second.warnings
    assert (tmp_path / "out/cat_step1.safetensors").exists()


def test_weights_whose_header_a_lora_browser_has_edited_are_kept(run):
    exported = Exported(run)
    file = exported.weights[0]
    save_file(load_file(file), file.with_suffix(".new"), exported.header() | {"modelspec.author": "me"})
    file.with_suffix(".new").replace(file)
    compare_snapshots({"run": run, "prompt": "ohwx rings", "num_inference_steps": 1})  # changes the usage hint
    assert Exported(run, step=2).header()["modelspec.author"] == "me"


def test_someone_elses_file_is_refused_before_anything_is_written(run, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/README.md").write_text("my project")
    with pytest.raises(RequestError, match=r"README\.md was not written by fvflow"):
        Exported(run, output_dir=tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["README.md"]


def test_step_that_was_trained_anew_replaces_its_earlier_file(home, tmp_path):
    hashes = []
    for seed in (1, 2):
        trained(home / "holiday-rows", tmp_path / "run", lora_rank=2, max_train_steps=1, seed=seed, on_change="restart")
        hashes.append(Exported(tmp_path / "run").header()["modelspec.hash_sha256"])
    assert hashes[0] != hashes[1]


def test_sparse_run_is_refused(home, tmp_path):
    trained(home / "holiday-rows", tmp_path / "run", lora_rank=2, max_train_steps=1, VSA_sparsity=0.5)
    with pytest.raises(RequestError, match="which ComfyUI and diffusers cannot run"):
        Exported(tmp_path / "run")


@pytest.mark.slow
def test_run_in_an_object_store_gives_the_same_files(run, bucket):
    remote = Storage(f"{bucket}/cat")
    for name in Storage(str(run)).sizes(""):
        remote.upload(run / name, name)
    summary = export_run({"run": remote.root})
    expected = Exported(run).contents()
    assert all(Storage(summary.output_dir).read(name) == expected[name] for name in summary.files)
    assert export_run({"run": remote.root}).written == []


def test_lora_of_release_0_2_is_exported_without_the_paths_that_it_stored(tmp_path):
    run = shutil.copytree(PROJECT / "tests/released/format-2-jobs/lora", tmp_path / "old")
    assert "/tmp/stored" in Path(run, "export/fvflow.json").read_text()
    exported = Exported(run)
    assert exported.summary.weights == ["old_step2.safetensors"]
    assert not any(b"/tmp/stored" in content for content in exported.contents().values())


@pytest.mark.parametrize("format_version", [1, 2])
def test_local_base_of_an_earlier_release_is_named_without_its_path(home, tmp_path, lora, format_version):
    trained(home / "holiday-rows", tmp_path / "old", model_path=str(home / "wan-base"), lora_rank=2, max_train_steps=1)
    shutil.rmtree(tmp_path / "old/export-1", ignore_errors=True)
    stored = {"format_version": format_version, "base_model": str(home / "wan-base"), "steps": 1, "student": None}
    (tmp_path / "old/export/fvflow.json").write_text(json.dumps(stored | {"data_path": str(home / "holiday-rows")}))
    exported = Exported(tmp_path / "old")
    assert exported.header()["ss_sd_model_name"] == "wan-base"
    assert not any(b"marguerite" in content for content in exported.contents().values())
