"""Tests that an export identifies its base model and dataset by content, and that readers locate and verify them."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from fastvideo_core import generate_from_prompts, generate_videos, train_model
from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.command_settings import ComparisonSettings, GenerationSettings, JudgingSettings
from fastvideo_core.evaluation.comparison_plan import plan_comparison
from fastvideo_core.evaluation.generation import plan_generation
from fastvideo_core.evaluation.judging import plan_judging
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.exports import is_exported
from fastvideo_core.models.loading import WeightFiles
from fastvideo_core.sampling.origins import open_trained
from tests.support import reference
from tests.support.datasets import build_prompts
from tests.support.training import crashed_in_step, interrupted_in_step, settings_for, slow, trained, weights

TRANSFORMER = "transformer/diffusion_pytorch_model.safetensors"
VAE = "vae/diffusion_pytorch_model.safetensors"
LORA = {"lora_rank": 2, "snapshot_steps": 1, "max_train_steps": 2, "learning_rate": 1e-2}
STUDENT = {"objective": "dmd", "lora_rank": 2, "max_train_steps": 1, "student_every": 1, "guidance_scale": 1}
VIDEO = {"prompt": "a red disc", "num_inference_steps": 2, "height": 32, "width": 32, "num_frames": 5}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_weights(path):
    """Change one tensor, and keep the file's size and modification time, as `cp -p` may."""
    before = path.stat()
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors[min(tensors)] += 0.5
    save_file(tensors, path, {"format": "pt"})
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def train_on(project, run="run", **options):
    return trained(project / "data", project / run, **{"model_path": project / "base"} | options)


def generation_plan(model_path, **options):
    return plan_generation(GenerationSettings.parse(VIDEO | {"model_path": model_path, "output_dir": "out"} | options))


def open_run_model(model_path):
    return open_trained(str(model_path), Cache())


def comparison_plan(run, **options):
    return plan_comparison(ComparisonSettings.parse(VIDEO | {"run": run} | options))


@pytest.fixture(scope="module")
def original_location(tmp_path_factory):
    return tmp_path_factory.mktemp("origins") / "first-place"


@pytest.fixture(scope="module")
def moved_project(data, original_location):
    """A base model, a dataset and a LoRA run, whose folder has been moved since."""
    base = shutil.copytree(reference.T2V, original_location / "base")
    edit_json(base / "vae/config.json", _name_or_path=str(base / "vae"))
    edit_json(base / "model_index.json", _name_or_path=str(base))
    shutil.copytree(data / "t2v", original_location / "data")
    train_on(original_location, **LORA)
    return original_location.rename(original_location.with_name("moved"))


@pytest.fixture
def project(moved_project, tmp_path, monkeypatch):
    """Return a copy of the moved project, with an empty cache."""
    monkeypatch.setenv("FVFLOW_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(moved_project, tmp_path / "project")


def export_files_containing(text, run):
    files = [path for path in run.glob("export*/**/*") if path.is_file()]
    assert files
    return [path for path in files if str(text).encode() in path.read_bytes()]


def test_exports_and_snapshots_contain_no_local_paths(moved_project, original_location):
    assert export_files_containing(original_location.parent, moved_project / "run") == []


@pytest.mark.slow
def test_student_export_contains_no_path_to_its_teacher_or_initial_lora(project):
    teacher = shutil.copytree(project / "base", project / "teacher")
    train_on(project, "student", **STUDENT, teacher_path=teacher, init_lora=project / "run/export-1")
    assert export_files_containing(project, project / "student") == []


@pytest.mark.slow
def test_removing_a_local_path_from_the_tokenizer_keeps_its_identity(project):
    edit_json(project / "base/tokenizer/tokenizer_config.json", name_or_path=str(project / "base"))
    build_prompts(project, project / "text", "disc", model_path=project / "base", num_frames=5)
    trained(project / "text", project / "first", **STUDENT, model_path=project / "base")
    assert export_files_containing(project, project / "first") == []
    assert trained(project / "text", project / "second", **STUDENT, model_path=project / "first/export")


def test_moved_project_finds_its_base_model(project):
    assert open_run_model(project / "run/export-1").name == str(project / "base")


def test_moved_project_finds_its_dataset(project):
    assert open_run_model(project / "run").metadata.data_path == str(project / "data")
    assert {row.dataset for row in comparison_plan(project / "run").run.trained} == {str(project / "data")}


def test_different_dataset_at_the_same_path_is_not_mistaken_for_the_training_data(project, data):
    shutil.rmtree(project / "data")
    shutil.copytree(data / "one", project / "data")
    assert open_run_model(project / "run").metadata.data_version is None


@pytest.mark.parametrize(
    "read",
    [
        open_run_model,
        lambda run: open_run_model(run / "export-1"),
        comparison_plan,
        lambda run: comparison_plan(run, model_path=run.parent / "base"),
        lambda run: generate_videos({"model_path": run / "export", "output_dir": "out", "compare_with_base": True}),
    ],
    ids=["run", "snapshot", "compare", "compare with the base named", "validate"],
)
def test_changed_base_model_is_refused(project, read):
    change_weights(project / "base" / TRANSFORMER)
    with pytest.raises(RequestError, match="is not the base model that"):
        read(project / "run")


def test_lora_can_be_applied_to_an_explicitly_given_different_base(project):
    change_weights(project / "base" / TRANSFORMER)
    assert len(generation_plan(project / "base", lora=project / "run/export-1").model.loras) == 1


def test_moved_base_model_is_remembered_after_being_given_once(project, tmp_path):
    snapshot = shutil.copytree(project / "run/export-1", tmp_path / "shared")
    base = (project / "base").rename(tmp_path / "elsewhere")
    with pytest.raises(RequestError, match=f"--model-path BASE --lora {snapshot}"):
        open_run_model(snapshot)
    generation_plan(base, lora=snapshot)
    assert open_run_model(snapshot).name == str(base)


def test_snapshot_from_an_earlier_release_is_verified_against_its_run_records(project, original_location):
    path = project / "run/export-1/fvflow.json"
    metadata = {name: value for name, value in json.loads(path.read_text()).items() if name != "base_weights"}
    path.write_text(json.dumps(metadata | {"base_model": str(original_location / "base")}))
    assert open_run_model(path.parent).name == str(project / "base")
    change_weights(project / "base" / TRANSFORMER)
    with pytest.raises(RequestError, match="is not the base model that"):
        open_run_model(path.parent)


@pytest.mark.slow
def test_judge_accepts_a_moved_teacher_and_refuses_a_changed_teacher(project):
    teacher = shutil.copytree(project / "base", project / "teacher")
    change_weights(teacher / TRANSFORMER)
    train_on(project, "student", **STUDENT, teacher_path=teacher)
    given = VIDEO | {"model_path": project / "student", "output_dir": "judged"}
    kept = shutil.copytree(teacher, project / "kept")
    change_weights(teacher / TRANSFORMER)
    with pytest.raises(RequestError, match=r"is not the teacher that .* give --teacher-path"):
        plan_judging(JudgingSettings.parse(given))
    plan = plan_judging(JudgingSettings.parse(given | {"teacher_path": kept}))
    assert plan.candidates["teacher"].model.name == str(kept)


def test_video_is_not_reused_when_weights_change_with_the_same_size_and_mtime(project):
    before = generation_plan(project / "base").requests[0].label
    change_weights(project / "base" / TRANSFORMER)
    assert generation_plan(project / "base").requests[0].label != before


@pytest.mark.parametrize("name", ["run", "run/export"])
def test_lora_run_is_sampled_as_its_base_transformer_plus_the_lora(project, name):
    model = open_run_model(project / name)
    weight = "blocks.0.attn1.to_q.weight"
    assert torch.equal(WeightFiles(model, "transformer").read(weight), weights(reference.T2V)[weight])
    assert [lora.name for lora in model.loras] == [str(project / "run/export/pytorch_lora_weights.safetensors")]


@pytest.mark.slow
def test_lora_run_in_bf16_gives_the_same_video_as_base_plus_lora(project):
    def video(**options):
        given = VIDEO | {"output_dir": "out", "transformer_precision": "bf16"} | options
        return Path(generate_from_prompts(given).videos[0].video).read_bytes()

    assert video(model_path=project / "run") == video(model_path="tiny", lora=project / "run/export-2")


def test_lora_run_is_sampled_with_the_vae_in_its_export(project):
    assert open_run_model(project / "run").fetch(["vae"]) == project / "run/export"


def test_merged_export_without_its_base_can_be_sampled_only_in_fp32(project):
    shutil.rmtree(project / "base")
    given = VIDEO | {"model_path": project / "run/export", "output_dir": "out"}
    with pytest.raises(RequestError, match="Give --transformer-precision fp32"):
        generate_from_prompts(given | {"transformer_precision": "bf16"})
    assert generate_from_prompts(given | {"transformer_precision": "fp32"}).videos


@pytest.mark.parametrize("model", ["run", "run/export", "run/export-2"])
def test_passing_a_copy_of_the_models_own_lora_sets_its_strength(project, model):
    copy = shutil.copy(project / "run/export-2/comfyui_lora.safetensors", project / "mine.safetensors")
    assert [lora.strength for lora in generation_plan(project / model, lora=f"{copy}:0.6").model.loras] == [0.6]


def test_lora_given_twice_is_applied_once(project):
    assert len(generation_plan("tiny", lora=[project / "run/export", project / "run/export-2"]).model.loras) == 1


def test_same_lora_at_two_strengths_is_refused(project):
    with pytest.raises(RequestError, match="are the same LoRA"):
        generation_plan("tiny", lora=[f"{project}/run/export:0.5", project / "run/export"])


def test_lora_from_another_step_of_the_same_run_is_refused(project):
    with pytest.raises(RequestError, match="another step"):
        generation_plan(project / "run", lora=project / "run/export-1")


def test_init_lora_already_merged_into_the_base_is_refused(project):
    with pytest.raises(RequestError, match="is merged into the weights"):
        train_on(project, "more", model_path=project / "run/export", init_lora=project / "run/export-2")


def test_crashed_extension_of_a_run_opens_at_its_newest_snapshot(project):
    with crashed_in_step(4):
        train_on(project, **LORA | {"max_train_steps": 9})
    assert open_run_model(project / "run").metadata.steps == 3
    assert generation_plan("tiny", lora=project / "run").model.loras[0].metadata.step == 3
    assert not is_exported(str(project / "run"))


@pytest.mark.slow
def test_interrupted_lora_run_opens_at_the_step_where_it_stopped(project):
    with interrupted_in_step(4):
        train_on(project, **LORA | {"max_train_steps": 9, "snapshot_steps": 100})
    assert open_run_model(project / "run").metadata.steps == 4


@pytest.mark.slow
def test_export_older_than_the_newest_checkpoint_is_refused_until_reexported(data, finished):
    with interrupted_in_step(5):
        trained(data / "t2v", finished, max_train_steps=9)
    with pytest.raises(RequestError, match="--max-train-steps 5 to export"):
        open_run_model(finished)
    trained(data / "t2v", finished, max_train_steps=5)
    assert open_run_model(finished).metadata.steps == 5


@pytest.mark.slow
def test_crashed_two_expert_extension_opens_each_experts_newest_weights(data, two_experts, tmp_path):
    train_model(settings_for(data / "t2v", tmp_path, **LORA, model_path=two_experts))
    assert is_exported(str(tmp_path))
    with crashed_in_step(4):
        trained(data / "t2v", tmp_path, **LORA | {"max_train_steps": 9}, model_path=two_experts)
    assert {lora.expert: lora.metadata.step for lora in open_run_model(tmp_path).loras} == {"high": 3, "low": 2}
    assert not is_exported(str(tmp_path))


@pytest.mark.parametrize("expert", [slow("high"), "low"])
def test_compare_scores_an_expert_only_in_its_own_noise_range(data, two_experts, tmp_path, expert):
    options = {"lora_rank": 2, "max_train_steps": 1, "export_adapter_only": True}
    trained(data / "t2v", tmp_path, **options, model_path=two_experts, expert=expert)
    boundary = json.loads(Path(two_experts, "model_index.json").read_text())["boundary_ratio"]
    assert [sigma >= boundary for sigma in comparison_plan(tmp_path).sigmas[0]] == 5 * [expert == "high"]


@pytest.mark.parametrize("name", ["report.html", "comparison.json"])
def test_compare_refuses_to_overwrite_user_files(project, name):
    (project / "mine/cells").mkdir(parents=True)
    (project / "mine" / name).write_text("{}")
    with pytest.raises(RequestError, match=f"holds files that `fvflow compare` did not write .*{name}"):
        comparison_plan(project / "run", output_dir=project / "mine")


def test_export_has_no_hard_links_or_symlinks(moved_project):
    exported = [path for path in (moved_project / "run/export").rglob("*") if path.is_file()]
    assert {(path.stat().st_nlink, path.is_symlink()) for path in exported} == {(1, False)}


@pytest.mark.slow
def test_user_files_in_an_export_survive_further_training(data, output):
    trained(data / "t2v", output, max_train_steps=1)
    storage = Storage(str(output))
    added = ["export/README.md", "export/vae/better.safetensors"]
    for name in added:
        storage.write(name, b"mine")
    trained(data / "t2v", output, max_train_steps=2)
    assert json.loads(storage.read("export/fvflow.json"))["steps"] == 2
    assert [storage.read(name) for name in added] == [b"mine", b"mine"]


@pytest.mark.slow
def test_run_refuses_to_replace_an_export_file_that_the_user_changed(project):
    change_weights(project / "run/export" / VAE)
    mine = (project / "run/export" / VAE).read_bytes()
    with pytest.raises(RequestError, match=f"{VAE} is not the file that fvflow wrote there"):
        train_on(project, **LORA | {"max_train_steps": 3})
    assert (project / "run/export" / VAE).read_bytes() == mine
    assert not (project / "run/export-3").exists()
    (project / "run/export").rename(project / "mine")
    assert len(train_on(project, **LORA | {"max_train_steps": 3})) == 3
