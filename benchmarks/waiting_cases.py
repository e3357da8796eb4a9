"""What `benchmarks.waiting` times: each command and Python entry on the tiny model, and a typical refusal of each.

Every case runs in a folder that `write_inputs` and `PREPARE` have filled, and needs no other case.
"""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path

from benchmarks.measure import write_prompts
from fastvideo_core.media.encoding import encode_mp4
from fastvideo_core.models.tiny.demo import DEMO_SCENES

MANY_CLIPS = 200
MANY_PROMPTS = 2000
REFUSED = 2  # the exit status of a wrong request


@dataclass(frozen=True)
class Case:
    name: str
    arguments: tuple[str, ...]  # of Python
    statuses: tuple[int, ...] = (0,)
    is_repeated: bool = False  # whether it is timed a second time, when nothing has changed


def command(name: str, line: str, **options: object) -> Case:
    return Case(name, ("-c", "from flows.cli import entry_point; entry_point()", *shlex.split(line)), **options)


def entry(function: str, argument: object, *, label: str = "", **options: object) -> Case:
    program = f"""
import fastvideo_core
try:
    fastvideo_core.{function}({argument!r})
except ValueError as error:
    print(error)
    raise SystemExit({REFUSED})
except RuntimeError as error:
    print(error)
    raise SystemExit(1 if hasattr(error, "summary") else 3)
"""
    return Case(f"{function}(){label}", ("-c", program), **options)


SIZE = {"max_height": 32, "max_width": 32, "num_frames": 9}
_DATASET = {"model_path": "tiny", "input": "clips", **SIZE}
_PROMPTS = {"model_path": "tiny", "input": "prompts.txt", "preprocess_task": "text_only"}
_STEPS = {"max_train_steps": 2, "mixed_precision": "no"}
TRAINING = {"model_path": "tiny", "data_path": "done/dataset", "lora_rank": 4, **_STEPS}
_STUDENT = {"objective": "dmd", "student_timesteps": [1000, 500], **_STEPS}
VIDEO = {"model_path": "tiny", "height": 32, "width": 32, "num_frames": 9, "num_inference_steps": 2}
_VALIDATION = {"model_path": "done/train/export", "num_inference_steps": 2}
_COMPARISON = {"num_inference_steps": 2, "prompt": "a red disc"}
NO_ENCODERS = {"picture_model": "none", "text_model": "none"}
_JUDGING = {"num_inference_steps": 4, "num_videos": 4, "prompt": "a red disc"}
_JUDGEMENT = {"model_path": "student/export", **_JUDGING}
_CURATION = {"input": "footage"}
_PIPELINE = {
    "model_path": "tiny",
    "output_dir": "out/run",
    "preprocess": {"input": "clips", **SIZE},
    "train": {"lora_rank": 4, **_STEPS},
    "validation": {"num_inference_steps": 2},
}
_DISTILLATION = {
    "model_path": "tiny",
    "output_dir": "out/distill",
    "prompts": ["a red disc", "a blue disc"],
    "preprocess": SIZE,
    "train": _STUDENT,
    "judge": _JUDGING,
}

# Builds the results that cases start from. Each checkout builds its own.
PREPARE = f"""
from fastvideo_core import build_dataset, generate_videos, train_model
build_dataset({_DATASET | {"output_dir": "done/dataset"}})
build_dataset({_PROMPTS | {"output_dir": "large"}})
train_model({TRAINING | {"output_dir": "done/train"}})
train_model({_STUDENT | {"model_path": "tiny", "data_path": "done/dataset", "output_dir": "student"}})
generate_videos({_VALIDATION | {"output_dir": "done/validation"}})
"""


def write_inputs(folder: Path) -> None:
    for name, count in (("clips", 2), ("many-clips", MANY_CLIPS)):
        (folder / name).mkdir()
        videos = [encode_mp4(scene.render(17, 64), 16) for scene in DEMO_SCENES[:2]]
        for number in range(count):  # trailing bytes make each file new, so that nothing is reused
            (folder / name / f"{number}.mp4").write_bytes(videos[number % 2] + b"\0\0\0\x0afree" + number.to_bytes(2))
            (folder / name / f"{number}.txt").write_text(f"a disc, number {number}")
    (folder / "footage").mkdir()
    (folder / "footage/long.mp4").write_bytes(encode_mp4(DEMO_SCENES[0].render(96, 64), 16))
    (folder / "page.safetensors").write_text("<html>")
    write_prompts(folder / "prompts.txt", MANY_PROMPTS)
    for name, config in (("run", _PIPELINE), ("distill", _DISTILLATION)):
        (folder / f"{name}.yaml").write_text(json.dumps(config))
        (folder / f"wrong-{name}.yaml").write_text(json.dumps(config | {"model_path": _ABSENT}))


def flags(settings: dict[str, object], output: str) -> str:
    values = settings | {"output_dir": f"out/{output}"}
    return " ".join(f"--{name.replace('_', '-')} {shlex.quote(str(value))}" for name, value in values.items())


_ABSENT = "./absent"
_NO_MODEL = {"model_path": _ABSENT}
_MANY_CLIPS = _DATASET | {"input": "many-clips"}
_GATED = (0, 1)  # a student of two steps may fail its gate

WORK = [
    command("--help", "--help"),
    command("doctor", "doctor --variants stock"),
    command("init", "init clips --model-path tiny --output-file out/small.yaml"),
    command("init, large", "init many-clips --model-path tiny --output-file out/large.yaml"),
    command("run", "run run.yaml", is_repeated=True),
    command("run --dry-run", "run run.yaml --dry-run"),
    command("distill", "distill distill.yaml", statuses=_GATED),
    command("distill --dry-run", "distill distill.yaml --dry-run"),
    command("curate", f"curate {flags(_CURATION, 'curate')}", is_repeated=True),
    command("plan", f"plan {flags(_DATASET, 'plan')}"),
    command("plan, large", f"plan {flags(_MANY_CLIPS, 'plan')}"),
    command("calibrate", f"calibrate {flags(_DATASET | {'preprocess_task': 't2v'}, 'calibrate')}"),
    command("preprocess", f"preprocess {flags(_DATASET, 'small')}", is_repeated=True),
    command("preprocess, large", f"preprocess {flags(_PROMPTS, 'large')}", is_repeated=True),
    command("status", "status done/dataset"),
    command("status, large", "status large"),
    command("rerun, large", "rerun large"),
    command("verify", "verify done/dataset"),
    command("verify, large", "verify large"),
    command("gc, large", "gc large"),
    command("train", f"train {flags(TRAINING, 'train')}"),
    command("train --dry-run", f"train --dry-run {flags(TRAINING, 'train')}"),
    command("compare", f"compare done/train {flags(_COMPARISON, 'compare')}"),
    command("generate", f"generate --prompt disc {flags(VIDEO, 'one')}", is_repeated=True),
    command("generate, 2 prompts", f"generate --prompt red --prompt blue {flags(VIDEO, 'two')}"),
    command("validate", f"validate {flags(_VALIDATION, 'validate')}", is_repeated=True),
    command("judge", f"judge {flags(_JUDGEMENT, 'judge')}", statuses=_GATED),
    command("evaluate", f"evaluate clips {flags(NO_ENCODERS, 'evaluate')}", is_repeated=True),
    command("ssim", "ssim clips/0.mp4 clips/1.mp4"),
    command("report", "report done", is_repeated=True),
    command("export", "export done --output-dir out/export", is_repeated=True),
    command("report, large", "report large"),
    entry("curate_clips", _CURATION | {"output_dir": "out/curate_clips"}),
    entry("build_dataset", _DATASET | {"output_dir": "out/build_dataset"}, is_repeated=True),
    entry("open_dataset", "large", label=", large"),
    entry("forecast_training", TRAINING | {"output_dir": "out/train_model"}),
    entry("train_model", TRAINING | {"output_dir": "out/train_model"}),
    entry("generate_from_prompts", VIDEO | {"prompt": "disc", "output_dir": "out/generate_from_prompts"}),
    entry("generate_videos", _VALIDATION | {"output_dir": "out/generate_videos"}),
    entry("compare_snapshots", _COMPARISON | {"run": "done/train", "output_dir": "out/compare_snapshots"}),
    entry("judge_student", _JUDGEMENT | {"output_dir": "out/judge_student"}, statuses=_GATED),
    entry("evaluate_videos", NO_ENCODERS | {"videos": "clips", "output_dir": "out/evaluate_videos"}),
    entry("export_run", {"run": "done", "output_dir": "out/export_run"}),
]

# By name, a command line with one mistake. Most have a wrong model path.
_WRONG_LINES = {
    "demo": "demo --output-dir .",
    "init": f"init {_ABSENT}",
    "init, model": f"init clips --model-path {_ABSENT}",
    "run": "run wrong-run.yaml",
    "run --dry-run": "run wrong-run.yaml --dry-run",
    "distill": "distill wrong-distill.yaml",
    "distill --dry-run": "distill wrong-distill.yaml --dry-run",
    "curate": f"curate {flags({'input': _ABSENT}, 'refused')}",
    "plan": f"plan {flags(_DATASET | _NO_MODEL, 'refused')}",
    "calibrate": f"calibrate {flags(_DATASET | _NO_MODEL, 'refused')}",
    "calibrate, input": f"calibrate {flags(_DATASET | {'input': _ABSENT}, 'refused')}",
    "preprocess": f"preprocess {flags(_DATASET | _NO_MODEL, 'refused')}",
    "preprocess, input": f"preprocess {flags(_DATASET | {'input': _ABSENT}, 'refused')}",
    **{name: f"{name} {_ABSENT}" for name in ("status", "rerun", "verify", "gc", "compare", "report", "export")},
    "train": f"train {flags(TRAINING | _NO_MODEL, 'refused')}",
    "train, component": f"train {flags(TRAINING | {'vae_path': 'page.safetensors'}, 'refused')}",
    "generate, file": f"generate --prompt disc {flags({'model_path': 'page.safetensors'}, 'refused')}",
    "train, dataset": f"train {flags(TRAINING | {'data_path': 'clips'}, 'refused')}",
    "train, task": f"train {flags(TRAINING | {'model_path': 'tiny-i2v'}, 'untrained')}",
    "train --dry-run": f"train --dry-run {flags(TRAINING | _NO_MODEL, 'refused')}",
    "generate": f"generate --prompt disc {flags(_NO_MODEL, 'refused')}",
    "validate": f"validate {flags(_NO_MODEL, 'refused')}",
    "validate, dataset": f"validate {flags({'model_path': 'tiny', 'data_path': 'clips'}, 'refused')}",
    "judge": f"judge {flags(_NO_MODEL, 'refused')}",
    "evaluate": f"evaluate {_ABSENT} --output-dir out/refused",
    "ssim": f"ssim clips/0.mp4 {_ABSENT}",
    "nightly": "nightly --output-dir clips",
    "serve": "serve --state-dir clips",
}
_OUTPUT = {"output_dir": "out/refused"}
_WRONG_ARGUMENTS = {
    "curate_clips": {"input": _ABSENT} | _OUTPUT,
    "build_dataset": _DATASET | _NO_MODEL | _OUTPUT,
    "open_dataset": _ABSENT,
    "forecast_training": TRAINING | _NO_MODEL | _OUTPUT,
    "train_model": TRAINING | _NO_MODEL | _OUTPUT,
    "generate_from_prompts": {"prompt": "disc"} | _NO_MODEL | _OUTPUT,
    "generate_videos": _NO_MODEL | _OUTPUT,
    "compare_snapshots": {"run": _ABSENT},
    "evaluate_videos": {"videos": _ABSENT} | _OUTPUT,
    "export_run": {"run": _ABSENT},
    "judge_student": _NO_MODEL | _OUTPUT,
}
_RANK_ARGUMENTS = ("-m", "fastvideo_core.training", *shlex.split(flags(TRAINING | _NO_MODEL, "refused")))

REFUSALS = [
    *(command(f"{name}: refused", line, statuses=(REFUSED,)) for name, line in _WRONG_LINES.items()),
    *(entry(name, argument, label=": refused", statuses=(REFUSED,)) for name, argument in _WRONG_ARGUMENTS.items()),
    Case("a rank: refused", _RANK_ARGUMENTS, (REFUSED,)),
]
