"""Records the first release's surface in format-1/surface/, from a checkout of that release:

    cd RELEASE && CUDA_VISIBLE_DEVICES= PYTHONPATH=RELEASE:THIS_CHECKOUT python -m tests.released.record_surface

It writes only the files that are missing. `fields` and `pages` run the flows, on Prefect and Ray, for some minutes.
"""

import tests.conftest  # noqa: F401 - keeps the libraries on loopback

# isort: split
import functools
import importlib
import json
import os
import shlex
import shutil
import tempfile
import time
from pathlib import Path

from fastvideo_core.rejections import Reason

import fastvideo_core
import flows.settings
from flows.cli import COMMANDS, app
from tests.released import internals, observing
from tests.released.flow_runs import run_flows
from tests.released.frozen import STORED, fields_of
from tests.released.recipes import CLIPS, ROLLOUTS
from tests.support.deployments import PREFECT, stopped_afterwards
from tests.support.processes import Run
from tests.support.s3 import free_port, is_listening

_LINE = 120
_VALUES = {
    "aspect_buckets": ["16:9,auto"],
    "charset": ["cp1251"],
    "data_path": ["a:2,b"],
    "input": ["a b", "a --input c"],
    "notify": ["slack-webhook/alerts"],
    "preprocess_task": ["text"],
    "resume_from_checkpoint": ["a-checkpoint", "latest"],
    "shard": ["shard-00001 --shard shard-00002"],
}
_FRACTIONS = {"drop_short_ratio", "ema_decay", "gpus_per_worker", "min_ssim", "training_cfg_rate"}
_TRAINING_FILE = {"model_path": "tiny", "data-path": "a", "cfg": 0.2, "seed": 1, "allow_tf32": True, "tp_size": 1}
_TRAINING_LINES = [
    "--output-dir out",
    "--output-dir=out --seed=2 --training_cfg_rate 0.3 --allow-tf32 False",
    "--output-dir first --output-dir out --hsdp-shard-dim -1 --wandb-run-name 'a b=c' --lora-rank 4",
    "--output-dir out --lora_training False --lora_rank 4 --dry-run=true --validation-steps 5",
    "--output-dir out --cpu-offload 1 --allow-tf32 no --vae-tiling",
]
_CONFIG = {
    "model_path": "tiny",
    "output_dir": "out",
    "seed": 3,
    "workers": 2,
    "preprocess": {"data_merge_path": "in", "preprocess_task": "ode_trajectory", "block_frames": 1},
    "train": {"lora-rank": 4, "tp_size": 1},
    "validate": {"min_ssim": 0.5},
}


def _values(argument, number):
    """What to give a flag: each choice, or a value that no other flag has."""
    name, hint = argument.field_info.name, str(argument.hint)
    if given := [*(argument.get_choices() or ()), *_VALUES.get(name, ())]:
        return given
    if "bool" in hint:
        return ["", "True", "false"] if len(argument.keys) else [""]
    if name in _FRACTIONS:
        return [f"0.{number}"]
    if "tuple" in hint:
        return [f"{number},{number + 1}"]
    return [f"{number}.5" if "float" in hint else str(number) if "int" in hint else f"some-{number}"]


def _command(name):
    arguments = [each for each in app[name].assemble_argument_collection(parse_docstring=True) if each.show]
    flags = {each.name: _values(each, 10 + at) for at, each in enumerate(arguments) if each.name.startswith("--")}
    least = [each.name.lower() for each in arguments if each.name not in flags]
    required = {each.name: each.field_info.name for each in arguments if each.required and each.name in flags}

    def line(given):
        return " ".join([name, *least, *(f"{flag} {value}".strip() for flag, value in (required | given).items())])

    def parses(given):
        try:
            return observing.parsed(line(given))
        except ValueError:
            return None

    examples = []
    for flag, values in flags.items():
        for value in values:
            if not (fitting := [each for each in examples if flag not in each and parses(each | {flag: value})]):
                examples += (fitting := [{}])
            fitting[0][flag] = value
    lines = [line(each) for each in examples]
    if aliases := COMMANDS[name].settings.aliases:
        others = {f"--{alias}": flags[f"--{field.replace('_', '-')}"][0] for alias, field in aliases.items()}
        inert = [f"--{flag} 1" for flag in sorted(COMMANDS[name].settings.inert)]
        lines.append(" ".join([line(others), *inert]))
    defaults = observing.parsed(line({}))
    return {
        "least": line({}),
        "defaults": defaults,
        "examples": [{"line": each, "gives": _changed(defaults, observing.parsed(each))} for each in lines],
    }


def _changed(defaults, values):
    return {name: value for name, value in values.items() if value != defaults[name]}


def commands():
    return {name: _command(name) for name in COMMANDS}


def training_module():
    def parsed(line):
        return observing.plain(internals.training_module_settings(shlex.split(line)).model_dump(mode="json"))

    Path("settings.yaml").write_text(json.dumps(_TRAINING_FILE))
    defaults = parsed("--model-path model_path --data-path data_path --output-dir output_dir")
    lines = [f"settings.yaml {line}" for line in _TRAINING_LINES]
    return {
        "lacks": sorted(flows.settings.TrainFlowSettings.model_fields.keys() - defaults.keys()),
        "file": _TRAINING_FILE,
        "examples": [{"line": line, "gives": _changed(defaults, parsed(line))} for line in lines],
    }


def prefect():
    deployments = observing.deployments()
    entrypoints = [each["entrypoint"] for each in deployments.values()]
    stages = observing.plain(flows.settings.PipelineSettings.model_validate(_CONFIG).model_dump(mode="json"))
    chained = "model_path output_dir data_path input seed workers objective block_frames lora_training min_ssim".split()
    gives = {
        stage: {name: stages[stage][name] for name in chained if name in stages[stage]}
        for stage in ("preprocess", "train", "validation")
    }
    return {
        "deployments": deployments,
        "flows": {entrypoint: observing.flow_at(entrypoint) for entrypoint in entrypoints},
        "tasks": observing.task_names(),
        "pipeline": {"config": _CONFIG, "gives": gives},
    }


def forms():
    own = [name for name, each in vars(flows.settings).items() if getattr(each, "__module__", "") == "flows.settings"]
    return {name: observing.form_of(name) for name in own}


def python():
    results = observing.results()
    names = {
        "Dataset": "schema recipe column ids close".split(),
        "Schema": ["name", "names"],
        "iter(PackedDataset)": ["state_dict", "load_state_dict"],
        "Pack": [name for name in dir(results["Pack"]) if not name.startswith("_")],
    }
    callables = [name for name in fastvideo_core.__all__ if name != "SCHEMAS"]
    return {
        "signatures": {name: observing.signature_of(getattr(fastvideo_core, name)) for name in callables},
        "results": {name: observing.members_of(each, names.get(name)) for name, each in results.items()},
        "schemas": {name: sorted(schema.names) for name, schema in fastvideo_core.SCHEMAS.items()},
        "packing_config": observing.packing_defaults(),
        "pretrain": observing.help_of("fastvideo_core.models.tiny.pretrain"),
        "benchmark_cases": [case.__name__ for case in importlib.import_module("benchmarks.models").CASES],
        "reasons": list(Reason),
    }


def keys():
    clip, prompt = {"input": "one", "validation_dataset_file": "input/prompts.json"}, {"input": "prompts.txt"}
    rollout = {"preprocess_task": "ode_trajectory", "num_inference_steps": 4}
    tasks = {
        "t2v": clip,
        "i2v": clip | {"model_path": "tiny-i2v", "preprocess_task": "i2v"},
        "text_only": prompt | {"preprocess_task": "text_only"},
        "rollout of a prompt": prompt | rollout,
        "rollout of a clip": clip | rollout,
        "rollout of a first frame": clip | rollout | {"model_path": "tiny-i2v"},
    }
    cases = dict(tasks)
    for name, options in tasks.items():
        cases[f"{name}, bfloat16"] = options | {"storage_dtype": "bfloat16"}
        if options["input"] == "one":
            cases[f"{name}, sampled"] = options | {"latent_sampling": "sample"}
    cases["t2v, another window"] = clip | {"num_frames": 5, "train_fps": 8, "do_temporal_sample": True, "seed": 1}
    cases["t2v, normalised and sampled in bfloat16"] = cases["t2v, sampled"] | cases["t2v, bfloat16"]
    cases["t2v, normalised and sampled in bfloat16"]["normalize_latents"] = True
    cases["rollout by multistep"] = prompt | rollout | {"solver": "multistep", "keep_states": "all", "flow_shift": 3}
    cases["rollout without guidance"] = prompt | rollout | {"guidance_scale": 1}
    encoders = ("vae", "text_encoder", "image_encoder", "transformer")
    cases["computed in bf16"] = tasks["rollout of a first frame"] | {f"{each}_precision": "bf16" for each in encoders}
    return {name: {"options": options, "keys": observing.keys_of(options)} for name, options in cases.items()}


def baselines():
    stages = {"preprocess": {"input": "input", "vae_precision": "fp16"}, "train": {"mixed_precision": "bf16"}}
    configs = {
        "the default cases": {"tolerances": {}},
        "a rollout": {"rollout": ROLLOUTS | {"input": "input"}},
        "other precisions": {"t2v": {"model_path": CLIPS["model_path"], **stages}},
    }
    found = {}
    for name, config in configs.items():
        Path("config.json").write_text(json.dumps(config))
        found[name] = {"config": config, "key": internals.baseline_key("config.json", "AMD EPYC (AVX2)")}
    return found


def resumed():
    run = observing.resumed_run()
    return run | {"stored": fields_of(run["stored"])}


@functools.cache
def _flows():
    port = free_port()
    start = f"server start --host 127.0.0.1 --port {port} --no-ui --analytics-off".split()
    env = {"PREFECT_API_URL": f"http://127.0.0.1:{port}/api"}
    with stopped_afterwards(Run(*start, program=PREFECT)) as server:
        server.wait_for(lambda: is_listening(port))
        printed, shown = run_flows(env)
        time.sleep(5)  # the server records task runs with a delay
        return printed, shown()


def fields():
    printed = observing.printed_without_flows() | _flows()[0]
    del printed["validate"]["error"]  # its gate was set to fail
    controls = ("untrained", "wrong_clip", "flat", "reconstruction")  # from the manual, as the demo takes long
    printed["demo"] = printed["run"] | {f"ssim_{name}": 0.0 for name in controls}
    return {name: fields_of(each) for name, each in printed.items()}


def pages():
    return _flows()[1]


def _written(value, indent="", used=0):
    """JSON that breaks only the objects and lists that do not fit on their line."""
    if len(flat := json.dumps(value)) + used < _LINE or not isinstance(value, dict | list):
        return flat
    inner = indent + " "
    if isinstance(value, dict):
        ends, items = "{}", [(f"{inner}{json.dumps(key)}: ", each) for key, each in value.items()]
    else:
        ends, items = "[]", [(inner, each) for each in value]
    lines = ",\n".join(start + _written(each, inner, len(start)) for start, each in items)
    return f"{ends[0]}\n{lines}\n{indent}{ends[1]}"


def record():
    (STORED / "surface").mkdir(exist_ok=True)
    for section in (commands, training_module, prefect, forms, python, keys, baselines, resumed, fields, pages):
        if not (file := STORED / f"surface/{section.__name__}.json").exists():
            with tempfile.TemporaryDirectory() as scratch:
                os.chdir(shutil.copytree(STORED, Path(scratch, "stored")))
                file.write_text(_written(section()) + "\n")


if __name__ == "__main__":
    record()
