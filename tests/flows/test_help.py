"""What `--help` prints."""

import re
import sys

import pytest
from rich.console import Console

from flows.cli import main
from flows.cli.execution import COMMANDS
from flows.cli.registry import app
from tests.support.processes import REPORT_IMPORTS, fvflow


def panels(output):
    """Parse help output into the first word of each row, by panel title."""
    found = re.findall(r"(?s)╭─ (.*?) ─.*?\n(.*?)╰", output)
    return {title: re.findall(r"(?m)^│ (?:\*  |   )?(\S+)", rows) for title, rows in found}


@pytest.fixture
def help_text(capsys, monkeypatch):
    """Return a function that runs fvflow in this process and returns what it printed."""
    monkeypatch.setattr(app, "console", Console(width=1000))  # so that no row is wrapped

    def run(*arguments):
        assert main(arguments) == 0
        return capsys.readouterr().out

    return run


def test_help_groups_the_commands_by_purpose(help_text):
    groups = panels(help_text("--help"))
    assert next(iter(groups.items())) == ("Get started", ["demo", "doctor", "init", "run", "distill"])
    assert groups.pop("Other") == ["--help", "--version"]
    assert [name for names in groups.values() for name in names] == list(COMMANDS)


def test_help_lists_the_main_flags_first_without_importing_torch_ray_or_prefect():
    result = fvflow("plan", "--help-all", program=(sys.executable, "-c", REPORT_IMPORTS), env={"COLUMNS": "1000"})
    assert result.stderr.endswith("imported:\n")
    (title, first), *others = panels(result.stdout).items()
    assert title == "Main options"
    assert first[:4] == ["--model-path", "--input", "--output-dir", "--preprocess-task"]
    assert "--verdicts" in first
    assert dict(others)["Reading the input"][:3] == ["--path-column", "--caption-column", "--media-root"]


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_shown_once_under_a_heading(help_text, name):
    groups = panels(help_text(name, "--help-all"))
    flags = [flag for rows in groups.values() for flag in rows if flag.startswith("--")]
    assert sorted(flags) == sorted("--" + flag.replace("_", "-") for flag in COMMANDS[name].flags)
    assert next(iter(groups)) == "Main options"
    assert len(groups["Main options"]) <= 12
    assert "Options" not in groups, "A settings class has no heading."


@pytest.mark.parametrize("line", ["train --help", "train -h", "--help train", "train --sed 1 --help"])
def test_short_help_shows_only_the_main_options_and_points_to_help_all(help_text, line):
    output = help_text(*line.split())
    groups = panels(output)
    assert list(groups) == ["Main options"]
    hidden = len(COMMANDS["train"].flags) - len(groups["Main options"])
    assert f"`fvflow train --help-all` shows {hidden} more flags." in output


def test_help_of_a_command_with_few_flags_shows_every_flag(help_text):
    output = help_text("rerun", "--help")
    assert "Usage: fvflow rerun OUTPUT_DIR" in output
    assert "--ray-address" in panels(output)["Main options"]
    assert "--help-all" not in output


@pytest.mark.parametrize("line", ["train --help-all", "--help-all train", "train --seed 1 --help-all"])
def test_help_shows_each_flags_description_choices_and_default(help_text, line):
    output = help_text(*line.split())
    assert "Usage: fvflow train --model-path VALUE --data-path VALUE --output-dir VALUE" in output
    assert re.search(r"--max-train-steps INT +Number of optimiser steps to train for\. \[default: 1000\]", output)
    assert re.search(r"--loader CHOICE .* \[choices: map, streaming\] \[default: map\]", output)
    assert "Main options" in panels(output)


def test_help_shows_no_single_default_for_a_rank_since_all_weights_train_without_one(help_text):
    (entry,) = re.findall(r"--lora-rank INT.*", help_text("train", "--help"))
    assert "Default: all weights train" in entry
    assert "[default:" not in entry
