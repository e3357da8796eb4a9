"""The deployments' forms: short, and still open to every released parameter."""

import jsonschema
import pytest
import yaml
from prefect.utilities.schema_tools import validate

from flows.distill import distill
from flows.pipeline import pipeline
from flows.preprocess import preprocess
from flows.settings import PipelineSettings, PreprocessSettings, RerunSettings, TrainFlowSettings
from tests.support.manual import PROJECT, code_below

REQUIRED = {"model_path": "tiny", "output_dir": "/out"}


def titles(schema, *, unfolded):
    for name, field in schema.get("properties", {}).items():
        yield name
        for inner in (field, *(field.get("anyOf", ()) if unfolded else ())):
            yield from titles(inner, unfolded=unfolded)


def test_the_pipelines_form_asks_for_a_thing_once_and_shows_few_fields():
    schema = PipelineSettings.model_json_schema()
    shown, every = (list(titles(schema, unfolded=each)) for each in (False, True))
    assert shown[:4] == ["model_path", "output_dir", "curate", "preprocess"]
    assert len(shown) <= 25
    assert [every.count(name) for name in ("model_path", "output_dir", "seed", "ray_address", "workers")] == [1] * 5
    assert len(every) > 140


def accepts(flow, settings):
    return not validate({"settings": settings}, flow.parameters.model_dump_for_openapi())


def test_the_deployments_take_the_configs_that_the_commands_take():
    configs = {each.stem: each.read_text() for each in (PROJECT / "deployments/configs").glob("[!n]*.yaml")}
    configs["guide"] = code_below("docs/guides/raw-footage.md", "Run it", "yaml")
    flows = {name: distill if "fvflow distill" in text else pipeline for name, text in configs.items()}
    refused = [name for name, text in configs.items() if not accepts(flows[name], yaml.safe_load(text))]
    assert refused == []
    assert set(flows.values()) == {pipeline, distill}
    assert not accepts(pipeline, REQUIRED | {"preprocess": {"input": {"path": "/in"}}})


def test_a_folded_field_and_its_released_key_mean_the_same():
    plain = REQUIRED | {"seed": 1, "preprocess": {"input": ["/in"], "retries": 0}, "train": {"model_path": "tiny-i2v"}}
    sent = plain | {"more": {"seed": 1}, "preprocess": {"input": ["/in"], "more": {"retries": 0}}}
    sent |= {"seed": 7, "validation": {"more": None}}
    assert accepts(pipeline, plain)
    assert accepts(pipeline, sent)
    assert PipelineSettings.parse(sent) == PipelineSettings.parse(plain)
    assert PipelineSettings.parse(sent).validation.seed == 1
    jsonschema.Draft202012Validator.check_schema(pipeline.parameters.model_dump_for_openapi())


@pytest.mark.parametrize("wrong", [{"retries": "many"}, {"retrys": 1}, {"more": {"retrys": 1}}])
def test_a_wrong_one_is_still_refused_by_the_server(wrong):
    assert accepts(preprocess, REQUIRED | {"input": ["/in"], "retries": 1})
    assert not accepts(preprocess, REQUIRED | {"input": ["/in"]} | wrong)


def test_what_is_pasted_loses_its_line_end_unless_a_file_has_it(tmp_path):
    values = {"model_path": " tiny\n", "output_dir": "s3://b/out/\r\n", "input": ["/in \n"], "ray_address": "auto\n"}
    given = PreprocessSettings.parse(values | {"path_column": "file\n"})
    assert given.model_path == "tiny"
    assert given.output_dir == "s3://b/out"
    assert given.input == ["/in"]
    assert given.ray_address == "auto"
    assert given.path_column == "file"
    assert TrainFlowSettings.parse(REQUIRED | {"data_path": "/a:2,/b\n"}).datasets == [("/a", 2), ("/b", 1)]
    (odd := tmp_path / "out\n").mkdir()
    given = RerunSettings.parse({"output_dir": str(odd), "shard": ["shard-00001\n"]})
    assert given.output_dir == str(odd)
    assert given.shard == ["shard-00001"]
