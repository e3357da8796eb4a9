"""The names that a released manual shows still work."""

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


def lost(released, today):
    return set(released.split()) - set(today)


def test_the_commands_and_their_flags():
    for name, flags in NAMES["flags"].items():
        command = COMMANDS[name]
        assert not lost(flags, {*command.flags, *command.settings.aliases}), name
    assert COMMANDS["plan"].flags >= COMMANDS["preprocess"].flags
    assert COMMANDS["calibrate"].flags >= set(fastvideo_core.DatasetSettings.model_fields)


def test_the_python_names():
    assert not lost(NAMES["python"], fastvideo_core.__all__)
    for name in fastvideo_core.__all__:
        assert getattr(fastvideo_core, name)


def test_the_columns_and_the_reason_codes():
    for schema, columns in NAMES["columns"].items():
        assert not lost(columns, fastvideo_core.SCHEMAS[schema].names), schema
    assert not lost(NAMES["reason_codes"], Reason)


def test_the_deployments_and_their_flows():
    entrypoints = {each["name"]: each["entrypoint"] for each in DEPLOYMENTS}
    for name, entrypoint in NAMES["deployments"].items():
        assert entrypoints[name] == entrypoint
        flow = pkgutil.resolve_name(entrypoint)
        assert flow.name == name
        assert list(flow.parameters.properties) == ["settings"]


def test_the_nightly_is_scheduled_but_off_and_never_runs_twice_at_once():
    (nightly,) = [each for each in DEPLOYMENTS if each["name"] == "nightly"]
    assert nightly["schedules"] == [{"cron": "0 2 * * *", "timezone": "UTC", "slug": "nightly", "active": False}]
    assert nightly["concurrency_limit"] == {"limit": 1, "collision_strategy": "CANCEL_NEW"}
    assert nightly["parameters"] == {"settings": {"output_dir": "~/fvflow-nightly"}}


def test_the_keys_and_defaults_of_a_packing_config():
    config = {"tokens": PACKING["tokens"], "groups": PACKING["groups"]}
    defaults = fastvideo_core.PackedDataset(config, {"mine": packed_samples()}).settings.model_dump(mode="json")
    assert {key: defaults[key] for key in NAMES["packing"]} == NAMES["packing"]


def test_the_fields_of_the_summaries():
    for name, fields in NAMES["summaries"].items():
        summary = getattr(fastvideo_core, name)
        assert not lost(fields, {*summary.model_fields, *summary.model_computed_fields}), name


def test_the_json_fields_of_the_commands_that_need_no_flow(tmp_path, monkeypatch):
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
        assert not lost(NAMES["json"][name], printed_by(*line)), name
