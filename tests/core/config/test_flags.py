"""Tests how command-line arguments are parsed into the values of settings."""

import shlex
from typing import Annotated, ClassVar

import pytest

from fastvideo_core.config.flags import ONE_VALUE_PER_FLAG, read_command_line
from fastvideo_core.config.settings import CommaSeparated, Settings


class ToySettings(Settings):
    aliases: ClassVar = {"random_state": "seed"}
    ignored_keys = frozenset({"tp_size"})

    seed: int = 0
    run_name: str = ""
    allow_tf32: bool = False
    steps: Annotated[tuple[int, ...], CommaSeparated] = ()
    prompt: Annotated[tuple[str, ...], ONE_VALUE_PER_FLAG] = ()


def parse(line, **options):
    return read_command_line(shlex.split(line), ToySettings, **options)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--run-name a", {"run_name": "a"}),
        ("--run_name=a=b", {"run_name": "a=b"}),
        ("--run-name '--a b'", {"run_name": "--a b"}),
        ("--seed 1 --random-state -2", {"seed": -2}),
        ("--allow-tf32", {"allow_tf32": True}),
        ("--allow_tf32 False", {"allow_tf32": False}),
        ("--allow-tf32 no", {"allow_tf32": False}),
        ("--allow-tf32=1", {"allow_tf32": True}),
        ("--steps 1,2 3 --steps 4", {"steps": (1, 2, 3, 4)}),
        ("--prompt a --prompt '[b]'", {"prompt": ("a", "[b]")}),
        ("--tp_size 1 --seed 1", {"seed": 1}),
    ],
)
def test_each_flag_syntax_parses_to_the_expected_value(line, expected):
    command_line = parse(line)
    assert ToySettings.parse(command_line.values).model_dump(exclude_unset=True) == expected
    assert command_line.other_tokens == []


def test_unrecognised_arguments_are_returned_to_the_caller():
    command_line = parse(
        "a --allow-tf32 b --prompt red disc --dry_run --limit=3 -- --seed", other_flags=["dry_run", "limit"]
    )
    assert command_line.other_tokens == ["a", "b", "disc", "--dry-run", "--limit=3", "--", "--seed"]


def test_flag_overrides_a_config_file_value_given_under_an_alias():
    command_line = parse("--seed 2 --steps 3", file_values={"random-state": 1, "steps": [1, 2], "run_name": "a"})
    assert ToySettings.parse(command_line.values) == ToySettings(seed=2, steps=(3,), run_name="a")
