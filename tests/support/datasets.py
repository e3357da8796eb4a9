"""Helpers that build and read datasets with the library alone, without Prefect or Ray."""

import re
import shlex
from contextlib import closing, contextmanager

import pyarrow.parquet as pq
import torch

from fastvideo_core import DatasetSettings, build_dataset
from fastvideo_core.dataset.writer import open_writer
from fastvideo_core.errors import FvflowError
from fastvideo_core.files.locations import filesystem
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.families import open_model
from fastvideo_core.preprocess.next_version import NextVersion, commit_unfinished_request, plan_under_lease
from fastvideo_core.preprocess.plan import plan_shards
from fastvideo_core.preprocess.plan_checks import summarise_plan
from fastvideo_core.preprocess.screened_input import list_input, resolve_request, screen_input
from fastvideo_core.preprocess.worker.builder import ShardBuilder
from flows.settings import RerunSettings

SMALL = {"model_path": "tiny", "max_height": 32, "max_width": 32, "num_frames": 9}
# The `encoded` counts of a run that encoded nothing.
NOTHING = {"vae": 0, "text": 0, "clip": 0, "rollout": 0}


def settings_of(source, output, **options):
    return DatasetSettings.parse(SMALL | {"input": source, "output_dir": output} | options)


def screened(source, output, **options):
    """List the input, and decide for each sample whether it is kept or rejected."""
    settings = settings_of(source, output, **options)
    request = resolve_request(settings, open_model(settings.model_path, settings.cache))
    return screen_input(list_input(request))


def verdicts_of(source, output, **options):
    """Return the keep or reject verdict of each input sample, by file name."""
    return {line["file_name"]: line for line in screened(source, output, **options).verdict_lines()}


def forecast_of(source, output, **options):
    """Return the summary that `fvflow plan` would give, as a dict."""
    return summarise_plan(screened(source, output, **options)).model_dump()


def plan_of(source, output, **options):
    """Return the shard plan for the input, without writing anything."""
    input = screened(source, output, **options)
    return plan_shards(input, input.recipe.with_weight_hashes(), input.stored)


def build(source, output, *, judged=False, **options):
    """Build a small dataset, and return its summary as a dict.

    A run with failed samples also returns its summary, unless `judged` is set, in which case it raises.
    """
    if options.keys() & {"failing", "only", "on_cuda"}:
        return _build_by_steps(source, output, **options)
    try:
        return build_dataset(settings_of(source, output, **options)).model_dump()
    except FvflowError as error:
        if judged or "written" not in error.summary:
            raise
        return error.summary


@contextmanager
def begun(source, output, *, only=(), on_cuda=False, **options):
    """Begin a build, and yield the dataset's next version and a shard builder, for a test to drive step by step."""
    input = screened(source, output, **options)
    with open_writer(Storage(input.settings.output_dir)) as writer:
        plan = plan_under_lease(writer, input, input.recipe.with_weight_hashes(), only)
        plan = commit_unfinished_request(writer, plan, on_cuda=on_cuda) if plan.jobs else plan
        with closing(ShardBuilder(input.settings)) as builder, NextVersion(writer, plan) as version:
            yield version, builder


def _build_by_steps(source, output, *, failing=(), **options):
    """The shards named in `failing` fail as a whole, as if their tasks had run out of retries."""
    with begun(source, output, **options) as (version, builder):
        for job in version.plan.jobs:
            if job.name in failing:
                version.fail(job, "the node was lost")
            else:
                ready = builder.precompute(job, rollouts=False) if job.recipe.has("rollout") else job
                version.record(builder.build(ready))
        return version.commit({}).model_dump()


def rerun(output, **options):
    """Rebuild a dataset from its stored settings, as `fvflow rerun` does."""
    stored = DatasetSettings.extract_from(
        RerunSettings.parse({"output_dir": str(output)} | options).merge_with_stored()
    )
    settings = stored.model_dump(mode="json")
    return build(settings.pop("input"), settings.pop("output_dir"), **settings)


def advised_rerun(message):
    """Return the dataset path of the `fvflow rerun` command at the end of a message, as a shell would parse it."""
    (output,) = shlex.split(re.search(r"fvflow rerun (.*)$", str(message))[1])
    return output


def build_prompts(folder, output, word, count=4, **options):
    """Build a text-only dataset of the prompts "WORD 0", "WORD 1" and so on, one per shard."""
    (folder / "p.txt").write_text("".join(f"{word} {number}\n" for number in range(count)))
    return build(folder / "p.txt", output, preprocess_task="text_only", samples_per_file=1, force=True, **options)


def words_in(dataset):
    """Return the first word of each row's caption."""
    return [row["caption"].split()[0] for row in dataset]


def live_files(output, folder="combined_parquet_dataset"):
    """Return the sorted paths of the dataset's published parquet files."""
    fs, path = filesystem(str(output))
    return sorted(name for name in fs.find(f"{path}/{folder}") if name.endswith(".parquet"))


def raw_rows(output, folder="combined_parquet_dataset"):
    """Read all rows with plain pyarrow, as a third-party reader would, and decode their tensors."""
    fs, _ = filesystem(str(output))
    rows = []
    for name in live_files(output, folder):
        with fs.open(name) as stream:
            rows += pq.read_table(stream).to_pylist()
    for row in rows:
        for name in [column.removesuffix("_bytes") for column in row if column.endswith("_bytes")]:
            data, shape, dtype = (row.pop(f"{name}_{suffix}") for suffix in ("bytes", "shape", "dtype"))
            row[name] = torch.frombuffer(bytearray(data), dtype=getattr(torch, dtype)).view(shape) if data else None
    return rows


def assert_same_rows(first, second, tolerance=1e-4):
    first, second = (sorted(raw_rows(output), key=lambda row: row["id"]) for output in (first, second))
    assert [row["id"] for row in first] == [row["id"] for row in second]
    assert len({row["id"] for row in first}) == len(first) > 0
    for one, other in zip(first, second, strict=True):
        assert one.keys() == other.keys()
        for name, value in one.items():
            if isinstance(value, torch.Tensor):
                torch.testing.assert_close(value, other[name], atol=tolerance, rtol=tolerance)
            else:
                assert value == other[name], name
