"""Observes the surface through public names and stored files. The same code reads the release and today's product."""

import dataclasses
import importlib
import inspect
import io
import json
import os
import re
import runpy
import shlex
import shutil
import sys
import typing
import warnings
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest import mock

import cyclopts
import prefect
import yaml
from pydantic import BaseModel
from safetensors.torch import load_file

import fastvideo_core
import flows.cli
import flows.settings
from tasks.form import fields_of
from tests.released.recipes import CLIPS, PACKING, ROLLOUTS, TRAINING, packed_samples
from tests.support.datasets import build
from tests.support.processes import as_flags
from tests.support.training import trained

PROJECT = Path(flows.__file__).parents[1]


def plain(value):
    """As JSON holds it, with the current folder as `$PWD`."""
    return json.loads(json.dumps(value, default=str).replace(os.getcwd(), "$PWD"))


class _Parsed(BaseException):
    pass


def parsed(line):
    """The value of every argument and setting as `fvflow` hands them to the command, which does not run."""
    parse = cyclopts.App.parse_args

    def parse_and_stop(*arguments, **options):
        raise _Parsed(*parse(*arguments, **options)[:2])

    with mock.patch.object(cyclopts.App, "parse_args", parse_and_stop), redirect_stdout(io.StringIO()) as output:
        try:
            flows.cli.main([*shlex.split(line), "--json"])
        except _Parsed as stopped:
            function, bound = stopped.args
        else:
            raise ValueError(json.loads(output.getvalue())["error"])
    bound.apply_defaults()
    values, hints = {}, typing.get_type_hints(function)
    for name, value in bound.arguments.items():
        models = [
            each for each in typing.get_args(hints[name]) if inspect.isclass(each) and issubclass(each, BaseModel)
        ]
        if value is None and models:
            value = models[0]()
        values |= value.model_dump(mode="json") if isinstance(value, BaseModel) else {name: value}
    return plain(values)


def printed_by(*arguments, status=0):
    with redirect_stdout(io.StringIO()) as output:
        assert flows.cli.main([*map(str, arguments), "--json"]) == status, output.getvalue()
    return json.loads(output.getvalue())


def printed_without_flows():
    """By each command that needs neither Prefect nor Ray, in a copy of format 1."""
    Path("prompts.txt").write_text("a red disc\n")
    rollouts = as_flags(ROLLOUTS | {"model_path": "tiny", "input": "prompts.txt", "output_dir": "new"})
    clips = as_flags(CLIPS | {"input": "input", "output_dir": "clips"})
    dry_run = ["train", *as_flags(TRAINING | {"data_path": "clips", "output_dir": "new"}), "--dry-run"]
    little = ["--max-samples", 1, "--step-counts", 4, "--reference-steps", 8, "--output-file", "calibration.json"]
    return {
        "calibrate": printed_by("calibrate", *rollouts, *little),
        "plan": printed_by("plan", *clips, "--verdicts", "verdicts.jsonl"),
        "plan --calibration": printed_by("plan", *rollouts, "--calibration", "calibration.json"),
        "plan --verdicts": {line["verdict"]: line for line in _lines("verdicts.jsonl")},
        "status": printed_by("status", "clips"),
        "verify": printed_by("verify", "clips"),
        "gc": printed_by("gc", "clips"),
        "train --dry-run": printed_by(*dry_run),
        "train --dry-run --pack-tokens": printed_by(*dry_run, "--pack-tokens", 64),
        "ssim": printed_by("ssim", "input/0.mp4", "input/1.mp4"),
        "report": printed_by("report", "clips", "--previews", 0),
        "a wrong request": printed_by("status", "input", status=2),
    }


def _lines(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def deployments():
    entries = yaml.safe_load((PROJECT / "deployments/prefect.yaml").read_text())["deployments"]
    return {each["name"]: {key: each[key] for key in each if key not in ("name", "description")} for each in entries}


def flow_at(entrypoint):
    module, _, name = entrypoint.rpartition(".")
    flow = getattr(importlib.import_module(module), name)
    classes = {name: hint for name, hint in typing.get_type_hints(flow.fn).items() if name != "return"}
    public = {each: name for name, each in vars(flows.settings).items() if inspect.isclass(each)}
    return {"name": flow.name, "parameters": [f"{name}: {public.get(each)}" for name, each in classes.items()]}


def form_of(name):
    """Each field of a class of `flows.settings`, as a deployment's parameter shows it to Prefect."""
    schema = getattr(flows.settings, name).model_json_schema()

    def takes(field):
        if "$ref" in field:
            return takes(schema["$defs"][field["$ref"].rpartition("/")[2]])
        if "anyOf" in field:
            return [kind for each in field["anyOf"] for kind in takes(each)]
        if field["type"] == "array":
            return [f"array of {kind}" for kind in takes(field["items"])]
        return [f"'{choice}'" for choice in field["enum"]] if "enum" in field else [field["type"]]

    return {
        name: {"takes": takes(field), "required": name in schema.get("required", ())}
        | ({"default": field["default"]} if "default" in field else {})
        for name, field in fields_of(schema).items()
    }


def task_names():
    for name in ("demo", "nightly", "pipeline"):
        importlib.import_module(f"flows.{name}")
    ours = [module for name, module in sys.modules.items() if name.partition(".")[0] in ("flows", "tasks")]
    tasks = [each for module in ours for each in vars(module).values() if isinstance(each, prefect.Task)]
    return {task.name: task.task_run_name for task in sorted(tasks, key=lambda task: task.name)}


def signature_of(function):
    """In order: each parameter's name, kind and default."""
    return [
        f"{each.name}{'' if each.default is each.empty else f'={each.default!r}'} ({each.kind.description})"
        for each in inspect.signature(function).parameters.values()
    ]


def results():
    """One of each kind of object that the public functions return, in a copy of format 1."""
    packs = iter(fastvideo_core.PackedDataset(PACKING, {"mine": packed_samples()}))
    pack = next(packs)
    parts = {f"Pack.{name}": getattr(pack, name) for name in ("text", "vae", "vit")}
    dataset, schema = fastvideo_core.open_dataset("clips"), fastvideo_core.SCHEMAS["t2v"]
    return {"Dataset": dataset, "Schema": schema, "iter(PackedDataset)": packs, "Pack": pack, **parts}


def members_of(thing, names=None):
    """The signature of each method. Other attributes have none."""
    names = names or [field.name for field in dataclasses.fields(thing)]
    members = {name: getattr(thing, name) for name in names if hasattr(thing, name)}
    return {name: signature_of(each) if inspect.ismethod(each) else None for name, each in members.items()}


def packing_defaults():
    config = {"tokens": PACKING["tokens"], "groups": PACKING["groups"]}
    return fastvideo_core.PackedDataset(config, {"mine": packed_samples()}).settings.model_dump(mode="json")


def help_of(module):
    """The flags that `python -m MODULE --help` lists, with their defaults."""
    with (
        mock.patch("sys.argv", [module, "--help"]),
        mock.patch("logging.basicConfig"),
        warnings.catch_warnings(action="ignore"),
        redirect_stdout(io.StringIO()) as output,
        suppress(SystemExit),
    ):
        runpy.run_module(module, run_name="__main__")
    return dict(re.findall(r"(--[a-z-]+).*?\[(?:default: )?(\w+)\]", output.getvalue()))


def keys_of(options):
    """Builds a dataset from a clip of format 1 or from a prompt, and reads each shard's index."""
    Path("one").mkdir(exist_ok=True)
    for name in ("0.mp4", "0.txt"):
        shutil.copy(Path("input", name), "one")
    Path("prompts.txt").write_text("a red disc\n")
    options = dict(options)
    build(options.pop("input"), "keyed", **options)
    manifest = json.loads(max(Path("keyed/_fvflow/manifests").iterdir()).read_text())
    found = {}
    for shard in sorted(manifest["shards"], key=lambda shard: shard["name"]):
        for sample, row, source, parts, *_ in _lines(f"keyed/_fvflow/notes/{shard['index']}")[1:]:
            found[f"{shard['name']} {sample}"] = {"row": row, "input": source, **parts}
    shutil.rmtree("keyed")
    return found


def resumed_run():
    """Takes format 1's run two steps further. The export holds the moving average, which no loss depends on."""
    lines = trained("clips", "run", **TRAINING, max_train_steps=4)
    (adapter,) = Path("run/export").glob("*lora_weights.safetensors")
    files = [path for path in Path("run").rglob("*") if path.is_file() and "_fvflow" not in path.parts]
    return {
        "files": sorted(str(path.relative_to("run")) for path in files),
        "stored": {"metrics.jsonl": lines[-1], "summary.json": json.loads(Path("run/summary.json").read_text())},
        "adapter_norms": {name: float(f"{tensor.norm():.6g}") for name, tensor in sorted(load_file(adapter).items())},
    }


def whole_surface():
    """Every setting's default, public signature, field of a summary, column and deployment."""

    def described(thing):
        if inspect.isclass(thing) and issubclass(thing, BaseModel):
            return dict.fromkeys([*thing.model_fields, *thing.model_computed_fields], "field")
        members = inspect.getmembers(thing, inspect.isfunction) if inspect.isclass(thing) else ()
        public = {name: each for name, each in (*members, ("()", thing)) if not name.startswith("_")}
        return {name: [re.sub(r"<.*>", "<code>", part) for part in signature_of(each)] for name, each in public.items()}

    def defaults(settings):
        return {
            name: "required" if field.is_required() else field.default for name, field in settings.model_fields.items()
        }

    public = {name: getattr(fastvideo_core, name) for name in fastvideo_core.__all__ if name != "SCHEMAS"}
    return plain(
        {
            "defaults": {name: defaults(each.settings) for name, each in flows.cli.COMMANDS.items()},
            "python": {name: described(thing) for name, thing in public.items()},
            "schemas": {
                name: dict.fromkeys(sorted(each.names), "column") for name, each in fastvideo_core.SCHEMAS.items()
            },
            "deployments": {name: flow_at(each["entrypoint"])["name"] for name, each in deployments().items()},
        }
    )
