"""Tests the causes of a quick start: what a refusal imports, and which services a command starts."""

import inspect
import json
import os
import re
import subprocess
import sys

import pytest

import fastvideo_core
from benchmarks.waiting_cases import REFUSALS, REFUSED, WORK, write_inputs
from fastvideo_core import api
from fastvideo_core.preprocess.stage import BUILDER
from flows.cli.execution import COMMANDS
from tests.support.datasets import build
from tests.support.media import sidecar_folder
from tests.support.processes import EMBEDDED, Run, fvflow, preprocess
from tests.support.s3 import free_port

SLOW_IMPORTS = {"torch", "diffusers", "transformers", "ray", "prefect.flow_engine"}

# Runs each program in a fork of a process that has imported nothing, except what every command imports.
RUN_EACH_SCRIPT = """
import json, os, runpy, sys
import flows.cli.execution, prefect.settings

def run(option, program, *arguments):
    sys.argv = ["fvflow", *arguments]
    try:
        exec(program) if option == "-c" else runpy.run_module(program, run_name="__main__")
    except SystemExit as error:
        return error.code

for number, arguments in enumerate(json.loads(sys.argv[1])):
    if not os.fork():
        started = []
        sys.addaudithook(lambda event, details: event == "subprocess.Popen" and started.append(str(details[1])))
        exit_now, os._exit = os._exit, sys.exit
        outcome = {"status": run(*arguments), "modules": list(sys.modules), "started": started}
        with open(f"outcome-{number}.json", "w") as file:
            json.dump(outcome, file)
        exit_now(0)
    os.wait()
"""


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    """By name, the outcome of each refusal that the benchmark times."""
    folder = tmp_path_factory.mktemp("refusals")
    write_inputs(folder)
    build(folder / "clips", folder / "done/dataset")
    programs = json.dumps([case.arguments for case in REFUSALS])
    subprocess.run([sys.executable, "-c", RUN_EACH_SCRIPT, programs], cwd=folder, check=True)
    return {
        case.name: json.loads((folder / f"outcome-{number}.json").read_text()) for number, case in enumerate(REFUSALS)
    }


@pytest.mark.parametrize("name", [case.name for case in REFUSALS])
def test_refusal_comes_before_any_slow_import_or_service(refusals, name):
    outcome = refusals[name]
    assert outcome["status"] == REFUSED
    assert SLOW_IMPORTS.intersection(outcome["modules"]) == set()
    assert [program for program in outcome["started"] if "tasks.runtime" in program or "torch" in program] == []


def test_benchmark_times_every_command_and_python_entry():
    entries = {f"{name}()" for name in fastvideo_core.__all__ if inspect.isfunction(getattr(api, name, None))}
    timed = {re.split("[,: ]", case.name)[0] for case in WORK}
    assert {*COMMANDS, *entries} - timed == {"demo", "nightly", "serve"}  # these work for minutes, or for ever


def _modules_of_actor(worker_class):
    program = "import sys; from fastvideo_core.process.actor import WorkerActor;"
    program += f"WorkerActor(None).prepare({worker_class!r}, 1, False); print(*sys.modules)"
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()


def test_actor_that_scans_footage_imports_no_torch():
    assert "torch" not in _modules_of_actor("fastvideo_core.curation.worker:Annotator")


@pytest.mark.slow
def test_actor_that_encodes_imports_no_solver():
    assert "fastvideo_core.sampling.solvers" not in _modules_of_actor(BUILDER)


def test_command_without_a_prefect_server_runs_no_prefect_flow(tmp_path):
    build(sidecar_folder(tmp_path / "in", 1), tmp_path / "out")
    (tmp_path / "in").rename(tmp_path / "moved")
    script = "import sys; from flows.cli import main; main(); print(*sys.modules, file=sys.stderr)"
    arguments = preprocess(tmp_path / "moved", tmp_path / "out")
    result = fvflow(*arguments, env=EMBEDDED, program=(sys.executable, "-c", script))
    assert result.json["reused"] == 1
    assert "flows.work.stages" in result.stderr.split()
    assert SLOW_IMPORTS.intersection(result.stderr.split()) == set()


def test_verbose_shows_a_failed_steps_traceback_without_a_prefect_server(tmp_path):
    arguments = ["validate", "--model-path", tmp_path / "absent", "--output-dir", tmp_path / "out", "--verbose"]
    assert "Attempt 1 of download model failed.\nTraceback" in Run(*arguments).finish().stderr


def _server_and_modules(folder):
    """Ask for the configured server in a process whose only sources of settings are in the folder."""
    program = "import sys; from tasks.runtime.prefect_server import configured_server;"
    program += "print(configured_server(), *sys.modules)"
    env = {"HOME": str(folder), "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    server, *modules = subprocess.check_output([sys.executable, "-c", program], cwd=folder, env=env, text=True).split()
    return server, modules


def test_prefect_is_not_imported_without_any_settings(tmp_path):
    _, modules = _server_and_modules(tmp_path)
    assert "prefect" not in modules


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "text"),
    [
        (".env", "PREFECT_API_URL="),
        ("prefect.toml", "[api]\nurl = "),
        ("pyproject.toml", "[tool.prefect.api]\nurl = "),
        (".prefect/profiles.toml", 'active = "mine"\n[profiles.mine]\nPREFECT_API_URL = '),
    ],
)
def test_server_is_found_in_each_of_prefects_files(tmp_path, file, text):
    (tmp_path / ".prefect").mkdir()
    (tmp_path / file).write_text(f'{text}"http://127.0.0.1:4200/api"\n')
    server, _ = _server_and_modules(tmp_path)
    assert server == "http://127.0.0.1:4200/api"


def test_server_named_only_in_a_prefect_profile_is_used(tmp_path):
    url = f"http://127.0.0.1:{free_port()}/api"
    (tmp_path / "profiles.toml").write_text(f'active = "mine"\n[profiles.mine]\nPREFECT_API_URL = "{url}"\n')
    env = {"PREFECT_PROFILES_PATH": str(tmp_path / "profiles.toml"), "PYTEST_CURRENT_TEST": None}
    result = fvflow("validate", "--model-path", "tiny", "--output-dir", tmp_path / "out", env=env, status=REFUSED)
    assert f"The Prefect server at {url} does not answer" in result.stderr
