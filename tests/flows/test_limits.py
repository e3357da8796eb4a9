"""Tests that oversized requests are refused under memory and CPU caps, and that large realistic ones are accepted."""

import io
import json
import shutil
import sys
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fastvideo_core.config.file import read_config
from fastvideo_core.errors import RequestError
from flows.settings import PreprocessSettings, TrainFlowSettings
from tests.support import reference
from tests.support.processes import SMALL_FLAGS, Run

PLAN = f"plan {' '.join(SMALL_FLAGS)} --output-dir out --preprocess-task text"
PROMPT = f"{PLAN} --input prompt.txt"
TRAIN = "train --model-path tiny --data-path data --output-dir out --dry-run"
DEEPLY_NESTED_LIST = "[" * 3000 + "]" * 3000

# Each case has a command line and a part of the expected error message.
REFUSED_CASES = {
    "aliases": ("run aliases.yaml", "past the limit of 1,000,000 values"),
    "merges": ("run merges.yaml", "past the limit of 1,000,000 values"),
    "cycle": ("run cycle.yaml", "an alias lies within"),
    "deep yaml": ("run deep.yaml", "nested past the limit"),
    "deep json": ("run deep.json", "nested past the limit"),
    "huge config": ("run huge.csv", "past the limit of 16,777,216 bytes"),
    "endless config": ("run /dev/zero", "past the limit of 16,777,216 bytes"),
    "huge table": (f"{PLAN} --input huge.csv", "past the limit of 4,294,967,296 bytes"),
    "huge validation file": (f"{PROMPT} --validation-dataset-file huge.csv", "past the limit of 4,294,967,296 bytes"),
    "table past the cap": (f"{PLAN} --input large.csv", "does not fit in the memory"),
    "many rows": (f"{PLAN} --input rows.parquet", "past the limit of 50,000,000 rows"),
    "deep table": (f"{PLAN} --input deep.json", "nested too deeply"),
    "deep caption": (f"{PLAN} --input caption.json", "nested past the limit"),
    "long number": (f"{PLAN} --input number.json", "thousands of digits"),
    "range": (f"{PLAN} --input shard-{{0..99999999999}}.tar", "past the limit of 1,000,000 files"),
    "backward range": (f"{PLAN} --input {{0..99999999999}}-{{1..0}}.tar", "past the limit of 1,000,000 files"),
    "archives": (f"{PLAN} --input nested.zip", "within 3 other archives"),
    "folders": (f"{PLAN} --input folders", "past the limit of 200 folders"),
    "deep model": (f"{PROMPT} --model-path ./model", "nested past the limit"),
    "deep calibration": (f"{PROMPT} --calibration deep.json", "not a calibration"),
    "huge calibration": (f"{PROMPT} --calibration huge.csv", "not a calibration"),
    "steps of a row": (f"{PROMPT} --validation-dataset-file steps.json", "past the limit of 10,000"),
    "steps": (f"{PROMPT} --preprocess-task ode_trajectory --num-inference-steps 4000000000", "limit of 10,000"),
    "high rate": (f"{PROMPT} --train-fps 1e300", "--train-fps: it is past the limit"),
    "low rate": (f"{PROMPT} --train-fps 1e-300", "--train-fps: it is under the limit"),
    "height": (f"{PROMPT} --max-height 1600000", "--max-height: it is past the limit"),
    "bucket": (f"{PROMPT} --frame-buckets 5,4000000001", "--frame-buckets: it is past the limit"),
    "aspect": (f"{PROMPT} --aspect-buckets {'9' * 400}:1", "--aspect-buckets"),
    "sliver": (f"{PROMPT} --gpus-per-worker 1e-300", "at least 0.001"),
    "ranks": (f"{TRAIN} --nproc-per-node 1000000", "--nproc-per-node: it is past the limit"),
    "passes": (f"{TRAIN} --gradient-accumulation-steps 10000000000", "past the limit"),
}
# The same inputs, changed as the error messages advise. Each case has a command line and the samples that it keeps.
ACCEPTED_CASES = {
    "smaller files": (f"{PLAN} --input prompt.txt part-1.csv", 2),
    "narrower range": (f"{PLAN} --input part-{{1..2}}.csv", 2),
    "unpacked": (f"{PLAN} --input nested-2.zip", 1),
    "higher folder": (f"{PLAN} --input folders/{'a/' * 20}", 1),
    "quoted number": (f"{PLAN} --input quoted.json", 1),
    "flat caption": (f"{PLAN} --input flat.json", 1),
    "fewer steps": (f"{PROMPT} --validation-dataset-file fewer.json", 1),
}

# Each command gets a fork, so that the imports are paid once.
_RUN_CAPPED_SCRIPT = """
import json, os, resource, sys
import psutil, pyarrow.parquet
import fastvideo_core.preprocess.plan_checks
from flows.cli import main

for name, line in json.loads(sys.argv[1]).items():
    if not os.fork():
        room = psutil.Process().memory_info().vms + (1 << 30)
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with open(f"{name}.out", "w") as sys.stdout:
            status = main([*line.split(), "--json"])
        os._exit(status)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def write_inputs(folder):
    """Write the files that the cases name. The multi-gigabyte files are sparse."""
    levels = [(n, f"*a{n - 1}," * 9) for n in range(1, 11)]
    texts = {
        "prompt.txt": "one",
        "part-1.csv": "caption\ntwo",
        "part-2.csv": "caption\nthree",
        "quoted.json": '[{"caption": "' + "9" * 5000 + '"}]',
        "flat.json": '[{"caption": ["a", "b"]}]',
        "fewer.json": '[{"caption": "a", "num_inference_steps": 10000}]',
        "aliases.yaml": "model_path: [&a0 [x]" + "".join(f", &a{n} [{each}]" for n, each in levels) + "]",
        "merges.yaml": "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [{each}]}}\n" for n, each in levels),
        "cycle.yaml": "model_path: &a [*a]",
        "deep.yaml": f"model_path: {DEEPLY_NESTED_LIST}",
        "deep.json": DEEPLY_NESTED_LIST,
        "caption.json": '[{"caption": ' + "[" * 600 + "]" * 600 + "}]",
        "number.json": '[{"caption": ' + "9" * 5000 + "}]",
        "steps.json": '[{"caption": "a", "num_inference_steps": 4000000000}]',
    }
    for name, text in texts.items():
        (folder / name).write_text(text)
    for name, size in (("huge.csv", 8 * 10**9), ("large.csv", 3 * 10**9)):
        with (folder / name).open("wb") as sparse:
            sparse.truncate(size)
    with pq.ParquetWriter(folder / "rows.parquet", pa.schema({"caption": pa.null()})) as writer:
        for _ in range(51):
            writer.write_table(pa.table({"caption": pa.nulls(10**6)}))
    name = "prompt.txt"
    data = b"one"
    for outer in ("nested-1.zip", "nested-2.zip", "nested-3.zip", "nested.zip"):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            archive.writestr(name, data)
        (folder / (name := outer)).write_bytes(data := buffer.getvalue())
    (deepest := folder / "folders" / "/".join("a" * 210)).mkdir(parents=True)
    (deepest / "prompt.txt").write_text("one")
    shutil.copytree(reference.T2V, folder / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "model/vae/config.json").write_text(DEEPLY_NESTED_LIST)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Run every case under the caps, and return its exit status and output, by name."""
    write_inputs(folder := tmp_path_factory.mktemp("limits"))
    lines = {name: line for name, (line, _) in (REFUSED_CASES | ACCEPTED_CASES).items()}
    result = Run(json.dumps(lines), program=(sys.executable, "-c", _RUN_CAPPED_SCRIPT), cwd=folder).finish()
    statuses = zip(lines, result.stdout.split(), strict=True)
    return {name: (int(status), (folder / f"{name}.out").read_text()) for name, status in statuses}


@pytest.mark.parametrize("name", REFUSED_CASES)
def test_oversized_request_is_refused_within_a_gigabyte_and_ten_cpu_seconds(outcomes, name):
    status, output = outcomes[name]
    assert status == 2
    assert REFUSED_CASES[name][1] in json.loads(output)["error"]
    assert len(output) < 1000


@pytest.mark.parametrize("name", ACCEPTED_CASES)
def test_advised_fix_for_an_oversized_input_works_under_the_same_caps(outcomes, name):
    status, output = outcomes[name]
    assert status == 0, output
    assert json.loads(output).get("kept") == ACCEPTED_CASES[name][1], output


def test_the_largest_ordinary_settings_are_accepted():
    shared = {"model_path": "tiny", "output_dir": "/out", "seed": 2**64 - 1}
    eight_k = {"max_height": 4320, "max_width": 7680, "num_frames": 10_001, "train_fps": 960, "workers": 4096}
    inputs = [f"s3://bucket/shard-{number:06d}.tar" for number in range(20_000)]
    settings = PreprocessSettings.parse(shared | eight_k | {"input": inputs, "num_inference_steps": 1000})
    assert settings.input == inputs
    assert settings.max_width == 7680
    long_run = {"data_path": "/data", "max_train_steps": 10**9, "nnodes": 2048, "max_grad_norm": 1e30}
    assert TrainFlowSettings.parse(shared | long_run).max_train_steps == 10**9


def test_yaml_aliases_and_merge_keys_work_in_a_config(tmp_path):
    (tmp_path / "a.yaml").write_text("one: &size {width: 1, height: 2}\ntwo: {<<: *size, height: 3}\nthree: *size")
    size = {"width": 1, "height": 2}
    assert read_config(tmp_path / "a.yaml") == {"one": size, "two": size | {"height": 3}, "three": size}


def test_path_that_yaml_parses_as_a_list_is_refused_until_quoted(tmp_path):
    (config := tmp_path / "a.yaml").write_text("model_path: tiny\ninput: /in\noutput_dir: [new]")
    with pytest.raises(RequestError, match="put quotes around"):
        PreprocessSettings.from_file(config)
    config.write_text(config.read_text().replace("[new]", "'[new]'"))
    assert PreprocessSettings.from_file(config).output_dir.endswith("/[new]")


def test_value_limit_also_applies_to_settings_passed_from_python():
    value = ["x"]
    for _ in range(7):
        value = [value] * 9
    with pytest.raises(RequestError, match="past the limit of 1,000,000 values"):
        PreprocessSettings.parse({"model_path": "tiny", "input": "/in", "output_dir": "/out", "frame_buckets": value})
