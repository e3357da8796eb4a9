"""Tests that the names shown in a released manual (listed in manual_names.toml) still exist."""

import pkgutil
import shutil
import tomllib
from pathlib import Path

import yaml

import fastvideo_core
from fastvideo_core.files.rejections import Reason
from flows.cli.execution import COMMANDS
from tests.released.recipes import CLIPS, PACKING, ROLLOUTS, TRAINING, packed_samples
from tests.support.commands import printed_by
from tests.support.processes import as_flags

HERE = Path(__file__).parent
DEPLOYMENTS = yaml.safe_load((HERE.parents[1] / "deployments/prefect.yaml").read_text())["deployments"]
NAMES = tomllib.loads((HERE / "manual_names.toml").read_text())


def missing_names(released, today):
    """Return the names in the space-separated string `released` that are not in `today`."""
    return set(released.split()) - set(today)


def test_released_commands_and_flags_still_exist():
    for name, flags in NAMES["flags"].items():
        command = COMMANDS[name]
        assert not missing_names(flags, {*command.flags, *command.settings.aliases}), name
    assert COMMANDS["plan"].flags >= COMMANDS["preprocess"].flags
    assert COMMANDS["calibrate"].flags >= set(fastvideo_core.DatasetSettings.model_fields)


def test_released_python_names_still_exist():
    assert not missing_names(NAMES["python"], fastvideo_core.__all__)
    for name in fastvideo_core.__all__:
        assert getattr(fastvideo_core, name)


def test_released_columns_and_reason_codes_still_exist():
    for schema, columns in NAMES["columns"].items():
        assert not missing_names(columns, fastvideo_core.SCHEMAS[schema].names), schema
    assert not missing_names(NAMES["reason_codes"], Reason)


def test_released_deployments_keep_their_entrypoints():
    entrypoints = {each["name"]: each["entrypoint"] for each in DEPLOYMENTS}
    for name, entrypoint in NAMES["deployments"].items():
        assert entrypoints[name] == entrypoint
        flow = pkgutil.resolve_name(entrypoint)
        assert flow.name == name
        assert list(flow.parameters.properties) == ["settings"]


def test_nightly_deployment_keeps_its_released_schedule_concurrency_and_parameters():
    (nightly,) = [each for each in DEPLOYMENTS if each["name"] == "nightly"]
    assert nightly["schedules"] == [{"cron": "0 2 * * *", "timezone": "UTC", "slug": "nightly", "active": False}]
    assert nightly["concurrency_limit"] == {"limit": 1, "collision_strategy": "CANCEL_NEW"}
    assert nightly["parameters"] == {"settings": {"output_dir": "~/fvflow-nightly"}}


def test_released_packing_config_keys_keep_their_defaults():
    config = {"tokens": PACKING["tokens"], "groups": PACKING["groups"]}
    defaults = fastvideo_core.PackedDataset(config, {"mine": packed_samples()}).settings.model_dump(mode="json")
    assert {key: defaults[key] for key in NAMES["packing"]} == NAMES["packing"]


def test_released_summary_fields_still_exist():
    for name, fields in NAMES["summaries"].items():
        summary = getattr(fastvideo_core, name)
        assert not missing_names(fields, {*summary.model_fields, *summary.model_computed_fields}), name


def test_summaries_without_a_public_name_keep_their_released_fields():
    for name, fields in NAMES["printed"].items():
        summary = pkgutil.resolve_name(name)
        assert not missing_names(fields, {*summary.model_fields, *summary.model_computed_fields}), name


def test_commands_without_a_flow_still_print_their_released_json_fields(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "format-1", tmp_path / "stored"))
    Path("prompts.txt").write_text("a red disc\n")
    rollouts = as_flags(ROLLOUTS | {"model_path": "tiny", "input": "prompts.txt"})
    training = as_flags(TRAINING | {"data_path": "clips", "output_dir": "new"})
    lines = {
        "plan": ["plan", *as_flags(CLIPS | {"input": "input", "output_dir": "clips"})],
        "calibrate": ["calibrate", *rollouts, "--step-counts", 4, "--reference-steps", 8],
        "status": ["status", "clips"],
        "report": ["report", "clips", "--previews", 0],
        "init": ["init", "input", "--model-path", "tiny"],
        "run --dry-run": ["run", "fvflow.yaml", "--dry-run"],
        "train --dry-run": ["train", *training, "--dry-run"],
        "train --dry-run --pack-tokens": ["train", *training, "--dry-run", "--pack-tokens", 64],
    }
    for name, line in lines.items():
        assert not missing_names(NAMES["json"][name], printed_by(*line)), name
