"""The manual names only things that exist, and its examples work."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from fastvideo_core.evaluation.nightly.evidence import Tolerances
from fastvideo_core.files.rejections import Reason
from flows.cli.execution import COMMANDS
from flows.settings import NightlySettings, PipelineSettings
from flows.work.nightly import NightlyConfig
from tests.support.commands import parsed_call

PROJECT = Path(__file__).parents[1]
FILES = [*PROJECT.glob("*.md"), *PROJECT.glob("docs/**/*.md")]
PAGES = {path.name: path.read_text() for path in FILES}
MANUAL = "\n".join(path.read_text() for path in sorted(FILES))


def test_every_reason_code_is_documented():
    section = PAGES["flags.md"].partition("## Reason codes")[2].partition("\n## ")[0]
    assert set(re.findall(r"^\| `(\w+)` \| \w", section, re.MULTILINE)) == set(Reason)


def test_every_test_cited_in_the_manual_exists():
    defined = {
        name for path in PROJECT.glob("tests/**/*.py") for name in re.findall(r"def (test_\w+)", path.read_text())
    }
    assert set(re.findall(r"`(test_\w+)`", MANUAL)) - defined == set()


def test_flag_reference_is_up_to_date():
    assert runpy.run_path(str(PROJECT / "docs/write_reference.py"))["page"]() == PAGES["flags.md"], "make docs"


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(text):
        return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in re.findall(r"(?m)^#+ (.*)", text)}

    for page in FILES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            assert not anchor or anchor in anchors(target.read_text()), (page.name, file, anchor)


def test_every_file_and_name_that_the_architecture_mentions_exists():
    source = [
        path for name in ("fastvideo_core", "flows", "tasks", "tests") for path in PROJECT.glob(f"{name}/**/*.py")
    ]
    files = re.findall(r"`([\w/]+\.py)`", PAGES["architecture.md"])
    assert [file for file in files if not any(path.match(file) for path in source)] == []
    words = {word for path in source for word in re.findall(r"\w+", path.read_text())}
    assert set(re.findall(r"[`.]([A-Z]\w+|\w+_\w+)(?=[`.])", PAGES["architecture.md"])) - words == set()


def test_every_flag_named_in_the_manual_exists():
    known = {name for command in COMMANDS.values() for name in (*command.flags, *command.settings.aliases)}
    present = MANUAL.replace(PAGES["CHANGELOG.md"], "")  # the changelog also names flags that have gone
    named = {flag.replace("-", "_") for flag in re.findall(r"`--([a-z][\w-]*)", present)}
    of_other_tools = {"shutdown_timeout", "w", "m"}  # torchrun's, and options in a trainer's prompt file
    assert named - known == {"help", "help_all", "json", "verbose", *of_other_tools}


@pytest.mark.parametrize("line", re.findall(r"^fvflow ([^$\n]*)$", MANUAL.replace("\\\n", ""), re.MULTILINE))
def test_every_example_command_parses(line):
    tokens = shlex.split(line.partition(" || ")[0], comments=True)
    assert parsed_call(tokens).func.__name__ == tokens[0]


def test_readme_links_to_every_page():
    pages = {str(path.relative_to(PROJECT)): path.read_text() for path in FILES}
    assert pages.keys() - set(re.findall(r"\]\(([^)#]*)", pages["README.md"])) == {"README.md"}


def test_every_page_with_shell_commands_is_run_by_a_test():
    pages = {str(path.relative_to(PROJECT)): path.read_text() for path in FILES}
    tests = "".join(path.read_text() for path in PROJECT.glob("tests/**/*.py"))
    taken = set(re.findall(r'shell_blocks\(\s*"([\w/.-]+)"', tests))
    assert {page for page, text in pages.items() if "```sh" in text} == taken


def test_every_message_quoted_in_troubleshooting_is_in_the_source():
    source = "".join(
        path.read_text() for name in ("fastvideo_core", "flows", "tasks") for path in (PROJECT / name).rglob("*.py")
    )
    joined = re.sub(r'"\s+f?"', "", source)
    assert [words for words in re.findall(r'"(.+?)"', PAGES["troubleshooting.md"]) if words not in joined] == []


def test_python_example_in_the_formats_reference_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", PAGES["formats.md"], re.DOTALL)
    exec(example, {})
    assert (tmp_path / "prompts/part-0.parquet").exists()


@pytest.mark.parametrize("path", sorted(PROJECT.glob("deployments/configs/wan*.yaml")), ids=lambda path: path.name)
def test_example_configs_use_a_published_model_and_set_no_ssim_threshold(path):
    settings = PipelineSettings.from_file(path)
    assert settings.train.model_path.startswith("Wan-AI/")
    assert settings.validation.min_ssim is None


def test_nightly_example_config_parses():
    settings = NightlySettings(output_dir="/nightly", config=PROJECT / "deployments/configs/nightly-wan2.1.yaml")
    assert NightlyConfig.of(settings, "/nightly/runs/1").names == ["t2v", "rollout"]


def test_nightly_guide_lists_the_default_tolerances():
    documented = {name: float(value) for name, value in re.findall(r"`(\w+)`: ([\d.]+)", PAGES["nightly.md"])}
    assert documented == Tolerances().model_dump()
