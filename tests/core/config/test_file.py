"""Tests that config values are parsed by the type of their setting, and not by YAML's implicit conversions."""

import pytest

from fastvideo_core.config.file import read_config
from fastvideo_core.errors import RequestError
from flows.settings import GenerateSettings, PipelineSettings, PreprocessSettings

REQUIRED_YAML = "model_path: tiny\noutput_dir: /out\n"


@pytest.fixture
def parse_pipeline(tmp_path):
    """Return a function that parses a pipeline config with extra YAML in its sections or at its top level."""

    def read(preprocess="", train="", top=""):
        text = f"{REQUIRED_YAML}{top}\npreprocess:\n  input: /in\n  {preprocess}\ntrain:\n  {train}\n"
        (tmp_path / "run.yaml").write_text(text)
        return PipelineSettings.from_file(tmp_path / "run.yaml")

    return read


@pytest.fixture
def parse_values(tmp_path):
    """Return a function that writes a config file and returns the values read from it."""

    def read(text, settings=PreprocessSettings, name="a.yaml"):
        (tmp_path / name).write_text(text)
        return read_config(tmp_path / name, settings)

    return read


@pytest.mark.parametrize("word", "no On off yes true 010 007 1_000 1e-4 1.10 12:30 2026-02-30 0x1F .inf =".split())
def test_text_setting_is_not_converted_to_a_boolean_number_or_date(parse_pipeline, word):
    assert parse_pipeline(f"trigger_word: {word}").preprocess.trigger_word == word


@pytest.mark.parametrize(("typed", "shapes"), [("16:9", ("16:9",)), ("[16:9, 4:3]", ("16:9", "4:3"))])
def test_aspect_ratios_need_no_quotes(parse_pipeline, typed, shapes):
    assert parse_pipeline(f"aspect_buckets: {typed}").preprocess.aspect_buckets == shapes


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("max_train_steps", "010", 10),
        ("max_train_steps", "1_000", 1000),
        ("max_train_steps", "2e3", 2000),
        ("learning_rate", "1e-4", 0.0001),
        ("mixed_precision", "no", "no"),
        ("cpu_offload", "no", False),
        ("cpu_offload", "Yes", True),
        ("flow_shift", "null", None),
        ("wandb_run_name", "2026-01-02", "2026-01-02"),
        ("wandb_run_name", "~", None),
    ],
)
def test_value_is_parsed_by_the_type_of_its_setting(parse_pipeline, name, typed, meant):
    assert getattr(parse_pipeline(train=f"{name}: {typed}").train, name) == meant


@pytest.mark.parametrize("typed", ["yes", "1:30"])
def test_yaml_boolean_or_sexagesimal_is_rejected_for_an_integer_setting(parse_pipeline, typed):
    with pytest.raises(RequestError, match="max_train_steps"):
        parse_pipeline(train=f"max_train_steps: {typed}")


@pytest.mark.parametrize(("typed", "is_on"), [("true", True), ("yes", True), ("no", False), ("false", False)])
def test_boolean_turns_an_optional_section_on_or_off(parse_pipeline, typed, is_on):
    assert (parse_pipeline(top=f"compare: {typed}").compare is not None) == is_on


def test_mandatory_stage_cannot_be_turned_off(parse_pipeline):
    with pytest.raises(RequestError, match="validation: false"):
        parse_pipeline(top="validation: no")


@pytest.mark.parametrize(("typed", "columns"), [("yes", ("all",)), ("[no, 1.10]", ("no", "1.10"))])
def test_keep_columns_accepts_a_boolean_or_a_list_of_names(parse_pipeline, typed, columns):
    assert parse_pipeline(f"keep_columns: {typed}").preprocess.keep_columns == columns


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("[null, ~, no]", ["null", "~", "no"]),
        ("[trigger]", "[trigger]"),
        ("a cat  # a comment", "a cat"),
        ("'the #1 cat'", "the #1 cat"),
        (r'"two\nlines"', "two\nlines"),
        (r'"a \"big\" cat"', 'a "big" cat'),
        (r'"a \(cat\)"', r"a \(cat\)"),
    ],
)
def test_prompt_text_is_preserved_as_typed(parse_values, typed, meant):
    assert parse_values(f"prompt: {typed}", GenerateSettings) == {"prompt": meant}


@pytest.mark.parametrize("line", ["default_caption: a cat #cute", "trigger_word: #ohwx", "output_dir: take #2"])
def test_value_truncated_by_a_yaml_comment_is_rejected(parse_values, line):
    with pytest.raises(RequestError, match="put quotes around the whole value"):
        parse_values(line)


@pytest.mark.parametrize("path", [r"D:\temp\new", r"C:\Users\me", "D:\\clips\\", r"data\new", r"\\server\share"])
def test_double_quoted_windows_path_keeps_its_backslashes(parse_values, path):
    assert parse_values(f'input: "{path}"\nseed: 1') == {"input": path, "seed": 1}


def test_escaped_backslashes_in_a_windows_path_are_unescaped(parse_values):
    assert parse_values(r'input: "D:\\temp\\new"') == {"input": r"D:\temp\new"}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "seed: 1\nseed: 2", "'seed' is given twice"),
        ("a.json", '{"seed": 1, "seed": 2}', "'seed' is given twice"),
        ("a.yaml", "max-height: 32\nmax_height: 64", "are the same setting"),
        ("a.yaml", "input: a\ndataset_path: b", "are the same setting"),
    ],
)
def test_duplicate_setting_is_rejected(parse_values, name, text, message):
    with pytest.raises(RequestError, match=message):
        parse_values(text, name=name)


def test_yaml_merge_key_value_is_parsed_by_the_type_of_its_target_setting(parse_values):
    text = "train: &shared {seed: 010, charset: 1252}\npreprocess: {<<: *shared, seed: 3}"
    assert parse_values(text, PipelineSettings)["preprocess"] == {"seed": 3, "charset": "1252"}


def test_boolean_is_rejected_for_a_text_setting():
    with pytest.raises(RequestError, match="trigger_word: it must be text"):
        PreprocessSettings.parse({"model_path": "tiny", "output_dir": "/out", "input": "/in", "trigger_word": False})


@pytest.mark.parametrize("name", ["data_path", "init_lora", "model_path", "resume_from_checkpoint", "output_dir"])
def test_windows_path_in_a_path_setting_is_rejected(parse_pipeline, name):
    with pytest.raises(RequestError, match="is a Windows path"):
        parse_pipeline(train=rf'{name}: "D:\temp\new"')
