"""A config's values mean what was typed."""

import pytest

from fastvideo_core.config.file import read_config
from fastvideo_core.errors import RequestError
from flows.settings import GenerateSettings, PipelineSettings, PreprocessSettings

REQUIRED = "model_path: tiny\noutput_dir: /out\n"


@pytest.fixture
def pipeline(tmp_path):
    def read(preprocess="", train="", top=""):
        text = f"{REQUIRED}{top}\npreprocess:\n  input: /in\n  {preprocess}\ntrain:\n  {train}\n"
        (tmp_path / "run.yaml").write_text(text)
        return PipelineSettings.from_file(tmp_path / "run.yaml")

    return read


@pytest.fixture
def values(tmp_path):
    def read(text, settings=PreprocessSettings, name="a.yaml"):
        (tmp_path / name).write_text(text)
        return read_config(tmp_path / name, settings)

    return read


@pytest.mark.parametrize("word", "no On off yes true 010 007 1_000 1e-4 1.10 12:30 2026-02-30 0x1F .inf =".split())
def test_a_text_setting_keeps_what_was_typed(pipeline, word):
    assert pipeline(f"trigger_word: {word}").preprocess.trigger_word == word


@pytest.mark.parametrize(("typed", "shapes"), [("16:9", ("16:9",)), ("[16:9, 4:3]", ("16:9", "4:3"))])
def test_an_aspect_ratio_needs_no_quotes(pipeline, typed, shapes):
    assert pipeline(f"aspect_buckets: {typed}").preprocess.aspect_buckets == shapes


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
def test_the_settings_type_decides_how_a_value_is_read(pipeline, name, typed, meant):
    assert getattr(pipeline(train=f"{name}: {typed}").train, name) == meant


@pytest.mark.parametrize("typed", ["yes", "1:30"])
def test_what_is_no_number_is_refused_as_one(pipeline, typed):
    with pytest.raises(RequestError, match="max_train_steps"):
        pipeline(train=f"max_train_steps: {typed}")


@pytest.mark.parametrize(("typed", "is_on"), [("true", True), ("yes", True), ("no", False), ("false", False)])
def test_a_section_can_be_switched(pipeline, typed, is_on):
    assert (pipeline(top=f"compare: {typed}").compare is not None) == is_on


def test_a_stage_that_always_runs_cannot_be_switched_off(pipeline):
    with pytest.raises(RequestError, match="validation: false"):
        pipeline(top="validation: no")


@pytest.mark.parametrize(("typed", "columns"), [("yes", ("all",)), ("[no, 1.10]", ("no", "1.10"))])
def test_keep_columns_is_a_switch_or_a_list_of_names(pipeline, typed, columns):
    assert pipeline(f"keep_columns: {typed}").preprocess.keep_columns == columns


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
def test_a_prompt_is_what_was_typed(values, typed, meant):
    assert values(f"prompt: {typed}", GenerateSettings) == {"prompt": meant}


@pytest.mark.parametrize("line", ["default_caption: a cat #cute", "trigger_word: #ohwx", "output_dir: take #2"])
def test_a_value_that_a_hash_would_cut_short_is_refused(values, line):
    with pytest.raises(RequestError, match="put quotes around the whole value"):
        values(line)


@pytest.mark.parametrize("path", [r"D:\temp\new", r"C:\Users\me", "D:\\clips\\", r"data\new", r"\\server\share"])
def test_a_windows_path_in_double_quotes_keeps_its_backslashes(values, path):
    assert values(f'input: "{path}"\nseed: 1') == {"input": path, "seed": 1}


def test_a_windows_path_may_be_escaped(values):
    assert values(r'input: "D:\\temp\\new"') == {"input": r"D:\temp\new"}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "seed: 1\nseed: 2", "'seed' is given twice"),
        ("a.json", '{"seed": 1, "seed": 2}', "'seed' is given twice"),
        ("a.yaml", "max-height: 32\nmax_height: 64", "are the same setting"),
        ("a.yaml", "input: a\ndataset_path: b", "are the same setting"),
    ],
)
def test_a_setting_that_is_given_twice_is_refused(values, name, text, message):
    with pytest.raises(RequestError, match=message):
        values(text, name=name)


def test_a_merged_value_is_read_by_the_setting_that_it_lands_in(values):
    text = "train: &shared {seed: 010, charset: 1252}\npreprocess: {<<: *shared, seed: 3}"
    assert values(text, PipelineSettings)["preprocess"] == {"seed": 3, "charset": "1252"}


def test_a_word_that_another_yaml_reader_made_a_switch_of_is_refused():
    with pytest.raises(RequestError, match="trigger_word: it must be text"):
        PreprocessSettings.parse({"model_path": "tiny", "output_dir": "/out", "input": "/in", "trigger_word": False})


@pytest.mark.parametrize("name", ["data_path", "init_lora", "model_path", "resume_from_checkpoint", "output_dir"])
def test_a_windows_path_in_a_config_is_refused_as_one(pipeline, name):
    with pytest.raises(RequestError, match="is a Windows path"):
        pipeline(train=rf'{name}: "D:\temp\new"')
