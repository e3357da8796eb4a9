"""Tests parsing and validating the packing config, and the examples in its reference page."""

import re
from pathlib import Path

import pytest

from fastvideo_core.errors import RequestError
from fastvideo_core.packing.settings import PackingSettings

MANUAL = (Path(__file__).parents[3] / "docs/reference/packing.md").read_text()
MINIMAL_CONFIG = "groups:\n  clips:\n    datasets: [data]\n"


def parse_config(tmp_path, text, encoding="utf-8"):
    (tmp_path / "mix.yaml").write_bytes(text.encode(encoding))
    return PackingSettings.from_file(tmp_path / "mix.yaml")


def test_default_token_limits_and_look_ahead(tmp_path):
    settings = parse_config(tmp_path, MINIMAL_CONFIG)
    assert settings.max_tokens == 36_864
    assert settings.max_loss_tokens == 1_000_000
    assert settings.look_ahead == 50


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_config_with_anchors_crlf_and_loose_types_is_parsed_in_any_encoding(tmp_path, encoding):
    text = """
        max-tokens: 65_536
        dropout:  # nothing to change yet
        tokens: {text_begin: "7"}
        groups:
          2024: &shared
            datasets: /data/café
            weight: 1e-1
            mandatory: yes
          stills: {<<: *shared, mandatory: no}
    """
    settings = parse_config(tmp_path, text.replace("\n", "\r\n"), encoding)
    assert settings.max_tokens == 65_536
    assert settings.dropout.vit == 0.4
    assert settings.tokens.text_begin == 7
    groups = [(name, each.datasets[0].path, each.weight, each.mandatory) for name, each in settings.groups.items()]
    assert groups == [("2024", "/data/café", 0.1, True), ("stills", "/data/café", 0.1, False)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must hold keys and values"),
        ("groups: [", "not valid YAML"),
        ("groups: {}", "no groups"),
        ("seed: 1", "groups is required"),
        (MINIMAL_CONFIG + "max_token: 5", "no setting 'max_token'. Did you mean 'max_tokens'?"),
        (MINIMAL_CONFIG + "    wieght: 2", "groups.clips: there is no setting 'wieght'. Did you mean 'weight'?"),
        (MINIMAL_CONFIG + "    weight: 0", "groups.clips.weight: .* greater than 0"),
        (MINIMAL_CONFIG + "    weight:", "groups.clips.weight"),
        (MINIMAL_CONFIG + "    weight: .nan", "groups.clips.weight"),
        (MINIMAL_CONFIG + "  clips:\n    datasets: [other]", "'clips' is given twice .* line 4"),
        (MINIMAL_CONFIG + "target_tokens: 40000", "target_tokens is over max_tokens"),
        (MINIMAL_CONFIG + "max_sample_tokens: 40000", "max_sample_tokens is over max_tokens"),
        (MINIMAL_CONFIG + "require_both_kinds: true", "needs a group of kind understanding"),
        (MINIMAL_CONFIG + "dropout: {text: 10}", "dropout.text: .* less than or equal to 1"),
        (MINIMAL_CONFIG + "dropout: {text_mode: 2}", "tokens.unconditional must be given"),
        ("groups: {clips: {datasets: []}}", "has no datasets"),
        ("groups: {clips: {datasets: }}", "has no datasets"),
        ("groups: {clips: {datasets: [{path: }]}}", "either a path or a source"),
        ("groups: {clips: {datasets: [data, ./data/]}}", "data is listed twice"),
        ("groups: {clips: {datasets: [{path: a, source: b}]}}", "either a path or a source"),
        ("groups: {clips: {datasets: [{source: b, task: edit}]}}", "bring their own task"),
        ("groups: {a: {kind: understanding, datasets: [{path: a, frame_condition_idx: 0}]}}", "kind: generation"),
    ],
)
def test_invalid_config_is_rejected_with_the_cause(tmp_path, text, message):
    with pytest.raises(RequestError, match=message):
        parse_config(tmp_path, text)


def test_missing_config_file_is_named_in_the_error(tmp_path):
    with pytest.raises(RequestError, match=r"Cannot read the config .*absent\.yaml"):
        PackingSettings.from_file(tmp_path / "absent.yaml")


def test_example_config_in_the_manual_parses_and_every_setting_is_documented(tmp_path):
    settings = parse_config(tmp_path, re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)[0])
    group = settings.groups["clips"]
    models = settings, group, group.datasets[0], settings.tokens, settings.dropout, settings.geometry
    names = [name for model in models for name in type(model).model_fields]
    assert [name for name in names if not re.search(rf"[`.]{name}`", MANUAL)] == []


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
def test_python_example_in_the_manual_runs():
    exec(re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)[0], names := {})
    assert names["pack"].fill > 0.9
