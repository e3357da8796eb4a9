"""Tests that the deployments' forms in the Prefect UI are short, yet accept every released parameter."""

import json

import jsonschema
import pytest
import yaml
from prefect.utilities.schema_tools import ValidationError, validate

from flows.distill import distill
from flows.generate import generate
from flows.pipeline import pipeline
from flows.preprocess import preprocess
from flows.settings import PipelineSettings, PreprocessSettings, RerunSettings, TrainFlowSettings
from tests.support.manual import PROJECT, code_below

REQUIRED = {"model_path": "tiny", "output_dir": "/out"}


def field_names(schema, *, unfolded):
    """Yield the names of a form's fields. With `unfolded`, include the fields of collapsed sections."""
    for name, field in schema.get("properties", {}).items():
        yield name
        for inner in (field, *(field.get("anyOf", ()) if unfolded else ())):
            yield from field_names(inner, unfolded=unfolded)


def test_pipeline_form_shows_few_fields_and_no_shared_setting_twice():
    schema = PipelineSettings.model_json_schema()
    visible, all_fields = (list(field_names(schema, unfolded=each)) for each in (False, True))
    assert visible[:4] == ["model_path", "output_dir", "curate", "preprocess"]
    assert len(visible) <= 26
    assert [all_fields.count(name) for name in ("model_path", "output_dir", "seed", "ray_address", "workers")] == [
        1
    ] * 5
    assert len(all_fields) > 140


def accepts(flow, settings):
    """Return whether Prefect's parameter validation accepts these settings for the flow."""
    return not validate({"settings": settings}, flow.parameters.model_dump_for_openapi())


def test_deployments_accept_the_same_configs_as_the_commands():
    configs = {each.stem: each.read_text() for each in (PROJECT / "deployments/configs").glob("[!n]*.yaml")}
    configs["guide"] = code_below("docs/guides/raw-footage.md", "Run it", "yaml")
    flows = {name: distill if "fvflow distill" in text else pipeline for name, text in configs.items()}
    refused = [name for name, text in configs.items() if not accepts(flows[name], yaml.safe_load(text))]
    assert refused == []
    assert set(flows.values()) == {pipeline, distill}
    assert not accepts(pipeline, REQUIRED | {"preprocess": {"input": {"path": "/in"}}})


def test_field_in_the_collapsed_more_section_equals_its_top_level_key():
    flat = REQUIRED | {"seed": 1, "preprocess": {"input": ["/in"], "retries": 0}, "train": {"model_path": "tiny-i2v"}}
    from_form = flat | {"more": {"seed": 1}, "preprocess": {"input": ["/in"], "more": {"retries": 0}}}
    from_form |= {"seed": 7, "validation": {"more": None}}
    assert accepts(pipeline, flat)
    assert accepts(pipeline, from_form)
    assert PipelineSettings.parse(from_form) == PipelineSettings.parse(flat)
    assert PipelineSettings.parse(from_form).validation.seed == 1
    jsonschema.Draft202012Validator.check_schema(pipeline.parameters.model_dump_for_openapi())


@pytest.mark.parametrize("wrong", [{"retries": "many"}, {"retrys": 1}, {"more": {"retrys": 1}}])
def test_server_refuses_a_misspelled_or_mistyped_field(wrong):
    assert accepts(preprocess, REQUIRED | {"input": ["/in"], "retries": 1})
    assert not accepts(preprocess, REQUIRED | {"input": ["/in"]} | wrong)


def test_pasted_values_are_stripped_of_whitespace_unless_the_path_exists_with_it(tmp_path):
    values = {"model_path": " tiny\n", "output_dir": "s3://b/out/\r\n", "input": ["/in \n"], "ray_address": "auto\n"}
    settings = PreprocessSettings.parse(values | {"path_column": "file\n"})
    assert settings.model_path == "tiny"
    assert settings.output_dir == "s3://b/out"
    assert settings.input == ["/in"]
    assert settings.ray_address == "auto"
    assert settings.path_column == "file"
    assert TrainFlowSettings.parse(REQUIRED | {"data_path": "/a:2,/b\n"}).datasets == [("/a", 2), ("/b", 1)]
    (folder_with_newline := tmp_path / "out\n").mkdir()
    settings = RerunSettings.parse({"output_dir": str(folder_with_newline), "shard": ["shard-00001\n"]})
    assert settings.output_dir == str(folder_with_newline)
    assert settings.shard == ["shard-00001"]


def test_descriptions_name_other_fields_by_their_labels_and_have_no_backticks():
    form = json.dumps(PipelineSettings.model_json_schema()["properties"]["train"])
    assert r"the rank of \"Init Lora\"" in form
    assert "`" not in form


def test_several_shards_may_be_pasted_into_one_item():
    settings = RerunSettings.parse({"output_dir": "/out", "shard": ["shard-00000, shard-00002"]})
    assert settings.shard == ["shard-00000", "shard-00002"]


@pytest.mark.parametrize(
    ("flow", "values", "refusal"),
    [
        (generate, {}, "'prompt' is a required property"),
        (generate, {"prompt": [], "prompt_file": None}, r"settings.prompt'.*\[\] should be non-empty"),
        (pipeline, {"preprocess": {"num_frames": 9}, "curate": None}, "'input' is a required property"),
        (pipeline, {"curate": {"min_motion": 1}}, "'input' is a required property"),
        (distill, {"prompts": [], "preprocess": {"num_frames": 9}}, r"settings.prompts'.*should be non-empty"),
        (preprocess, {"input": ["/in"], "num_frames": 0}, r"num_frames'.*0 is less than the minimum of 1$"),
        (preprocess, {"input": ["/in"], "more": {"workers": 0}}, r"more.workers'.*0 is less than the minimum of 1$"),
        (pipeline, {"preprocess": {"input": "/in", "num_frames": 0}}, "0 is less than the minimum of 1$"),
        (pipeline, {"curate": {"input": "/in", "more": {"retries": -1}}}, "-1 is less than the minimum of 0$"),
    ],
)
def test_server_refuses_an_incomplete_or_impossible_form_and_names_the_field(flow, values, refusal):
    with pytest.raises(ValidationError, match=refusal):
        validate({"settings": REQUIRED | values}, flow.parameters.model_dump_for_openapi(), raise_on_error=True)


@pytest.mark.parametrize(
    ("flow", "values"),
    [
        (generate, {"prompt": [], "prompt_file": "/prompts.txt"}),
        (pipeline, {"curate": {"input": ["/in"]}, "preprocess": {"num_frames": None}}),
        (distill, {"prompts": [], "preprocess": {"input": ["/prompts.txt"]}}),
    ],
)
def test_any_one_source_is_enough(flow, values):
    assert accepts(flow, REQUIRED | values)


def test_a_deployment_may_store_parameters_that_still_lack_their_prompt():
    stored = {"settings": {"model_path": "tiny", "prompt": [], "prompt_file": None}}
    assert not validate(stored, generate.parameters.model_dump_for_openapi(), ignore_required=True)
