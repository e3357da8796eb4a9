"""Tests fvflow in a user's project that has its own `flows` and `tasks`, as many users of Prefect have."""

import os
import sys
import tomllib

import pytest

from tests.support.manual import PROJECT, code_below
from tests.support.media import sidecar_folder
from tests.support.processes import EMBEDDED, as_flags, fvflow, ray_node
from tests.support.training import QUICK


@pytest.fixture
def project(tmp_path):
    """The user's project."""
    (tmp_path / "project/flows").mkdir(parents=True)
    (tmp_path / "project/flows/__init__.py").write_text("")
    (tmp_path / "project/tasks.py").write_text("OWNER = 'the user'")
    return tmp_path / "project"


@pytest.fixture
def environment(project, tmp_path):
    """An environment with the project first on PYTHONPATH, and with the `fvflow` script that pip would write."""
    script = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["scripts"]["fvflow"]
    module, function = script.split(":")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/fvflow").write_text(f"#!{sys.executable}\nfrom {module} import {function}\n{function}()")
    (tmp_path / "bin/fvflow").chmod(0o755)
    return {"PYTHONPATH": f"{project}:{PROJECT}", "PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}


def test_command_starts_with_the_project_on_the_import_path(project, environment):
    assert "Get started" in fvflow("--help", program=["fvflow"], cwd=project, env=environment).stdout


def test_children_find_our_packages_without_site_packages_being_moved_forward(project, environment):
    """A Prefect worker removes site-packages, which PROJECT stands for here, from the PYTHONPATH of its runs."""
    program = "import os, fastvideo_core.startup as ours; ours.prefer_own_packages(); print(os.environ['PYTHONPATH'])"
    inherited = fvflow(program=[sys.executable, "-c", program], cwd=project, env=environment).stdout.strip()
    kept = [folder for folder in inherited.split(":") if folder != str(PROJECT)]
    child = [sys.executable, "-P", "-c", "import flows.settings, tasks.settings"]
    fvflow(program=child, env={"PYTHONPATH": ":".join([*kept, str(PROJECT)])})


def test_python_entries_leave_the_projects_modules_alone(project, environment):
    program = "from fastvideo_core import build_dataset, train_model; import tasks; print(tasks.OWNER)"
    assert fvflow(program=[sys.executable, "-c", program], cwd=project, env=environment).stdout == "the user\n"


@pytest.mark.parametrize("package", ["flows", "tasks"])
def test_projects_folder_without_an_init_file_stays_importable(tmp_path, package):
    (tmp_path / package).mkdir()
    (tmp_path / package / "etl.py").write_text("OWNER = 'the user'")
    program = f"import {package}.settings, {package}.etl; print({package}.etl.OWNER)"
    result = fvflow(program=[sys.executable, "-c", program], cwd=tmp_path, env={"PYTHONPATH": str(PROJECT)})
    assert result.stdout == "the user\n"


@pytest.mark.slow
def test_projects_flow_builds_on_its_own_ray_and_trains_on_a_node_that_has_the_project_too(
    project, environment, served, report_sink
):
    sidecar_folder(project / "clips", 2, height=72, width=128)
    code = code_below("docs/guides/python.md", "If your project has its own `flows` or `tasks`")
    (project / "flows/refresh.py").write_text(f"{code}\nprint(refresh('clips', 'data'))")
    own_flow = [sys.executable, "-m", "flows.refresh"]
    assert fvflow(program=own_flow, cwd=project, env=EMBEDDED | served.env | environment).json == 2

    with ray_node("--num-cpus=1", env=report_sink | environment) as head:
        flags = QUICK | {"data_path": "data", "output_dir": "run", "nnodes": 1, "ray_address": head.address}
        trained = fvflow("train", *as_flags(flags), "--json", program=["fvflow"], cwd=project, env=environment)
    assert trained.json["steps"] == QUICK["max_train_steps"]
