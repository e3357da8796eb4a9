"""Whatever the first release offered to scripts and programs is still there, and means the same. It may only grow."""

import importlib
import json
import re
import shlex
import shutil
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest

import fastvideo_core
import flows.cli
import flows.settings
from fastvideo_core.models.defaults import ENGLISH_NEGATIVE_PROMPT
from tests.released import internals, observing
from tests.released.flow_runs import run_flows
from tests.released.frozen import (
    STORED,
    assert_has_released_fields,
    assert_still_takes,
    breaks,
    missing_fields,
    released,
)
from tests.released.observing import PROJECT, parsed, plain, printed_by
from tests.released.recipes import CLIPS, packed_samples
from tests.support.processes import as_flags
from tests.support.s3 import wait_until

COMMANDS, PREFECT, PYTHON = released("commands"), released("prefect"), released("python")

# A setting's released default, which is now None, wherever it had that default.
NOW_UNSET = {
    # Each model gets what its makers publish. The keys show that the tiny models still get these values.
    "guidance_scale": 6.0,
    "validation_guidance_scale": 6.0,
    "flow_shift": 5.0,
    "negative_prompt": ENGLISH_NEGATIVE_PROMPT,
    # Each method gets what it was published with. A run that began with these values keeps them.
    "learning_rate": 1e-5,
    "weight_decay": 1e-4,
    "max_grad_norm": 1.0,
    # Without either, training takes the fastest memory plan that fits.
    "gradient_checkpointing": False,
    "cpu_offload": False,
}

# What came after the release, as (line, default, value). `make docs` would drop a lost flag from the reference.
_VARIANTS = {"variants": ("--variants attention=flash", [], ["attention=flash"])}
_SAMPLING = _VARIANTS | {"guidance_scale_2": ("--guidance-scale-2 3", None, 3)}
ADDED = {
    "doctor": {
        "model_path": ("--model-path a/b", "tiny", "a/b"),
        "cache_dir": ("--cache-dir /cache", None, "/cache"),
        "seed": ("--seed 1", 42, 1),
        "variants": ("--variants stock", ["race"], ["stock"]),
        "output_dir": ("--output-dir /out", None, "/out"),
    },
    "train": _VARIANTS
    | {
        "base_precision": ("--base-precision fp8 --lora-training", None, "fp8"),
        "gpu_memory": ("--gpu-memory 23.5", None, 23.5),
        "enable_gradient_checkpointing_type": ("--enable-gradient-checkpointing-type attention", None, "attention"),
        "export_symlinks": ("--export-symlinks", False, True),
        "export_adapter_only": ("--export-adapter-only", False, True),
    },
} | dict.fromkeys(["plan", "calibrate", "preprocess", "validate"], _SAMPLING)
ADDED_FIELDS = {
    "preprocess": {"variants"},
    "rerun": {"variants"},
    "train": {"plan", "variants", "races"},
    "train --dry-run": {"fits", "plan", "would_fit", "host_bytes", "disk_bytes"},
}

# Between them they have every task, every part, bfloat16 and sampled latents.
QUICK_KEYS = {"t2v, sampled", "i2v, bfloat16", "text_only", "rollout of a prompt, bfloat16", "rollout of a first frame"}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def _format_1(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)


def default_today(name, default):
    return None if name in NOW_UNSET and NOW_UNSET[name] == default else default


def examples(command):
    """Lines that between them give every flag, choice and alias, each with the value of every setting."""
    recorded = COMMANDS[command]
    defaults = {name: default_today(name, value) for name, value in recorded["defaults"].items()}
    yield recorded["least"], defaults
    for example in recorded["examples"]:
        turned_off = re.findall(r"--([\w-]+) false", example["line"])
        yield example["line"], defaults | {flag.replace("-", "_"): False for flag in turned_off} | example["gives"]


def as_fastvideo_spells(line):
    """With underscores, and with `=` before a flag's only value."""
    line = re.sub(r"--([\w-]+)", lambda flag: "--" + flag[1].replace("-", "_"), line)
    return re.sub(r"(--\w+) ([^- ]\S*)(?= --|$)", r"\1=\2", line)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_alias_and_default(command):
    for line, values in examples(command):
        assert breaks(values, parsed(line)) == [], line
    line, values = max(examples(command), key=lambda example: len(example[0]))
    assert breaks(values, parsed(as_fastvideo_spells(line))) == []


@pytest.mark.parametrize("command", ADDED)
def test_the_flags_that_were_added_since(command):
    least = COMMANDS[command]["least"] if command in COMMANDS else command
    flags = ADDED[command]
    assert breaks({name: default for name, (_, default, _) in flags.items()}, parsed(least)) == []
    given = parsed(" ".join([least, *(line for line, _, _ in flags.values())]))
    assert breaks({name: value for name, (_, _, value) in flags.items()}, given) == []


def test_no_command_flag_or_public_name_is_lost_or_left_unlisted():
    """Add a new name to names.json by hand. None may ever be taken out of it."""
    listed = json.loads((PROJECT / "tests/released/names.json").read_text())
    today = {name: {*each.flags, *each.settings.aliases} for name, each in flows.cli.COMMANDS.items()}
    assert today | {"python": set(fastvideo_core.__all__)} == {name: set(each.split()) for name, each in listed.items()}


def module_settings(*arguments):
    return plain(internals.training_module_settings(arguments).model_dump(mode="json"))


def without(names, values):
    return {name: value for name, value in values.items() if name not in names}


def test_the_training_module_takes_the_flags_of_the_command():
    lacks = released("training_module")["lacks"]
    for line, values in examples("train"):
        line = re.sub(rf" --({'|'.join(lacks).replace('_', '-')}) \S+", "", line)
        for spelled in (line, as_fastvideo_spells(line)):
            assert breaks(without(lacks, values), module_settings(*spelled.split()[1:])) == [], spelled
    for name, (line, _, value) in ADDED["train"].items():
        assert module_settings(*COMMANDS["train"]["least"].split()[1:], *line.split())[name] == value


def test_the_training_module_takes_a_file_and_flags_that_outrank_it():
    recorded, (_, defaults) = released("training_module"), next(examples("train"))
    Path("settings.yaml").write_text(json.dumps(recorded["file"]))
    for example in recorded["examples"]:
        values = without(recorded["lacks"], defaults) | example["gives"]
        assert breaks(values, module_settings(*shlex.split(example["line"]))) == [], example["line"]
    Path("whole.yaml").write_text(json.dumps(recorded["file"] | {"output_dir": "/out"}))
    assert module_settings("whole.yaml") == module_settings("settings.yaml", "--output-dir", "/out")


def test_the_other_entry_points():
    scripts = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["scripts"]
    assert scripts["fvflow"] == "flows.cli:entry_point"
    assert callable(flows.cli.entry_point)
    assert breaks(PYTHON["pretrain"], observing.help_of("fastvideo_core.models.tiny.pretrain")) == []
    for name in ("models", "orchestration", "planning", "scale"):
        assert '__name__ == "__main__"' in Path(importlib.import_module(f"benchmarks.{name}").__file__).read_text()
    assert set(PYTHON["benchmark_cases"]) - set(importlib.import_module("benchmarks.models").CASES) == set()


@pytest.mark.usefixtures("_format_1")
def test_the_environment_names_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FVFLOW_CACHE_DIR", str(tmp_path / "cache"))
    printed_by("plan", *as_flags(CLIPS | {"input": "input", "output_dir": "clips"}))
    assert any(path.is_file() for path in (tmp_path / "cache").rglob("*"))


def test_the_deployments_and_their_flows_and_tasks():
    today = observing.deployments()
    assert today["nightly"]["schedules"][0].pop("active") is False  # it was on, which nobody had asked for
    assert breaks(PREFECT["deployments"], today) == []
    assert breaks(PREFECT["flows"], {each: observing.flow_at(each) for each in PREFECT["flows"]}) == []
    assert breaks(PREFECT["tasks"], observing.task_names()) == []


@pytest.mark.parametrize(("name", "fields"), released("forms").items(), ids=list(released("forms")))
def test_the_fields_of_each_flows_parameter(name, fields):
    today = observing.form_of(name)
    assert fields.keys() - today.keys() == set()
    for field, form in fields.items():
        assert set(form["takes"]) - set(today[field]["takes"]) == set(), field
        if "default" in form:
            assert breaks({"default": default_today(field, form["default"])}, today[field], field) == []
        else:  # Prefect's form sends a default that it shows, which then counts as given
            assert "default" not in today[field], field
    assert [field for field in today if today[field]["required"] and not fields.get(field, {}).get("required")] == []


@pytest.mark.parametrize(
    ("command", "name"),
    [("preprocess", "PreprocessSettings"), ("train", "TrainFlowSettings"), ("validate", "ValidateSettings")],
)
def test_each_flag_is_a_key_of_a_config_and_of_a_flows_parameter(command, name):
    for line, values in examples(command):
        keys = {}
        for flag, value in re.findall(r"--([\w-]+)((?: [^- ]\S*)*)", line):
            keys.setdefault(flag, []).extend(value.split() or [True])
        given = {key: each if key == "input" else each[-1] for key, each in keys.items()}
        if "data_merge_path" in given:
            given["data_merge_path"] = given.pop("input") + keys["data_merge_path"]
        settings = getattr(flows.settings, name).model_validate(given)
        assert breaks(values, plain(settings.model_dump(mode="json"))) == [], given


def test_a_config_chains_its_stages():
    settings = flows.settings.PipelineSettings.model_validate(PREFECT["pipeline"]["config"])
    assert breaks(PREFECT["pipeline"]["gives"], plain(settings.model_dump(mode="json"))) == []


@pytest.mark.parametrize("name", PYTHON["signatures"])
def test_the_signature_of_each_public_name(name):
    assert name in fastvideo_core.__all__
    assert_still_takes(PYTHON["signatures"][name], observing.signature_of(getattr(fastvideo_core, name)), name)


@pytest.mark.usefixtures("_format_1")
def test_what_the_public_names_return():
    results = observing.results()
    for kind, members in PYTHON["results"].items():
        today = observing.members_of(results[kind], list(members))
        assert {name: each is None for name, each in today.items()} == {
            name: each is None for name, each in members.items()
        }, kind
        for name in filter(lambda name: members[name] is not None, members):
            assert_still_takes(members[name], today[name], f"{kind}.{name}")


def test_the_schemas_the_version_and_the_reason_codes():
    """`test_docs.py` holds the page of reason codes to the code."""
    added = {"t2v_validation": ["sampling_options"], "i2v_validation": ["sampling_options"]}
    expected = {name: sorted([*columns, *added.get(name, ())]) for name, columns in PYTHON["schemas"].items()}
    assert breaks(expected, {name: sorted(each.names) for name, each in fastvideo_core.SCHEMAS.items()}) == []
    assert re.match(r"\d+\.\d+", fastvideo_core.__version__)
    documented = re.findall(r"(?m)^\| `(\w+)` \|", (PROJECT / "docs/reference/inputs.md").read_text())
    assert set(PYTHON["reasons"]) - set(documented) == set()


def test_the_keys_and_defaults_of_a_packing_config():
    assert breaks(PYTHON["packing_config"], observing.packing_defaults()) == []
    fastvideo_core.PackedDataset(PYTHON["packing_config"], {"mine": packed_samples()})


def assert_have_their_fields(outputs):
    for command, printed in outputs.items():
        assert_has_released_fields(command, printed)
        assert ADDED_FIELDS.get(command, set()) - printed.keys() == set(), command


@pytest.mark.usefixtures("_format_1")
def test_the_fields_of_the_commands_that_need_no_flow():
    assert_have_their_fields(observing.printed_without_flows())


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.usefixtures("_format_1")
def test_the_fields_task_runs_and_artifacts_of_the_flows(services):
    printed, shown = run_flows(services)
    assert_have_their_fields(printed)

    def gone():
        today = shown()
        pages = released("pages").items()
        return [(at, name) for at, page in pages for kind in page for name in page[kind] if name not in today[at][kind]]

    with suppress(AssertionError):
        wait_until(lambda: not gone(), 60, 1)  # the server records task runs with a delay
    assert gone() == []


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case in QUICK_KEYS else pytest.mark.slow) for case in released("keys")]
)
def test_content_keys(case):
    """Another key would make the next update of a stored dataset encode that part again."""
    shutil.copytree(STORED / "input", "input")
    recorded = released("keys")[case]
    assert observing.keys_of(recorded["options"]) == recorded["keys"]


@pytest.mark.parametrize("case", released("baselines"))
def test_the_key_of_a_baseline(case):
    """With another key, the nightly would find no baseline."""
    recorded = released("baselines")[case]
    Path("config.json").write_text(json.dumps(recorded["config"]))
    assert internals.baseline_key("config.json", "AMD EPYC (AVX2)") == recorded["key"]


@pytest.mark.usefixtures("_format_1")
def test_a_loras_checkpoint_resumes_with_its_moving_average_and_writes_the_same_files():
    recorded, today = released("resumed"), observing.resumed_run()
    assert today["stored"]["summary.json"]["resumed_from"] == 2
    assert today["adapter_norms"] == pytest.approx(recorded["adapter_norms"], rel=1e-3)
    assert set(recorded["files"]) - set(today["files"]) == set()
    assert missing_fields(recorded["stored"], today["stored"], "run") == []
