import re
from pathlib import Path

import pytest

from fastvideo_core.errors import RequestError
from fastvideo_core.packing.settings import PackingSettings

MANUAL = (Path(__file__).parents[3] / "docs/reference/packing.md").read_text()
GROUP = "groups:\n  clips:\n    datasets: [data]\n"


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "mix.yaml").write_bytes(text.encode(encoding))
    return PackingSettings.from_file(tmp_path / "mix.yaml")


def test_the_defaults(tmp_path):
    settings = read(tmp_path, GROUP)
    assert settings.max_tokens == 36_864
    assert settings.max_loss_tokens == 1_000_000
    assert settings.look_ahead == 50


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_as_people_write_it(tmp_path, encoding):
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
    settings = read(tmp_path, text.replace("\n", "\r\n"), encoding)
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
        (GROUP + "max_token: 5", "no setting 'max_token'. Did you mean 'max_tokens'?"),
        (GROUP + "    wieght: 2", "groups.clips: there is no setting 'wieght'. Did you mean 'weight'?"),
        (GROUP + "    weight: 0", "groups.clips.weight: .* greater than 0"),
        (GROUP + "    weight:", "groups.clips.weight"),
        (GROUP + "  clips:\n    datasets: [other]", "'clips' is given twice .* line 4"),
        (GROUP + "target_tokens: 40000", "target_tokens is over max_tokens"),
        (GROUP + "max_sample_tokens: 40000", "max_sample_tokens is over max_tokens"),
        (GROUP + "require_both_kinds: true", "needs a group of kind understanding"),
        (GROUP + "dropout: {text: 10}", "dropout.text: .* less than or equal to 1"),
        (GROUP + "dropout: {text_mode: 2}", "tokens.unconditional must be given"),
        ("groups: {clips: {datasets: []}}", "has no datasets"),
        ("groups: {clips: {datasets: }}", "has no datasets"),
        ("groups: {clips: {datasets: [{path: }]}}", "either a path or a source"),
        ("groups: {clips: {datasets: [data, ./data/]}}", "data is listed twice"),
        ("groups: {clips: {datasets: [{path: a, source: b}]}}", "either a path or a source"),
        ("groups: {clips: {datasets: [{source: b, task: edit}]}}", "bring their own task"),
        ("groups: {a: {kind: understanding, datasets: [{path: a, frame_condition_idx: 0}]}}", "kind: generation"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(RequestError, match=message):
        read(tmp_path, text)


def test_a_missing_config_is_named(tmp_path):
    with pytest.raises(RequestError, match=r"Cannot read the config .*absent\.yaml"):
        PackingSettings.from_file(tmp_path / "absent.yaml")


def test_the_manuals_config_is_valid_and_every_setting_is_in_the_manual(tmp_path):
    settings = read(tmp_path, re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)[0])
    group = settings.groups["clips"]
    models = settings, group, group.datasets[0], settings.tokens, settings.dropout, settings.geometry
    names = [name for model in models for name in type(model).model_fields]
    assert [name for name in names if not re.search(rf"[`.]{name}`", MANUAL)] == []


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
def test_the_manuals_example_runs():
    exec(re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)[0], names := {})
    assert names["pack"].fill > 0.9
