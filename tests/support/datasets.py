"""Builds datasets with the library alone, in this process, through the calls that the flow's tasks make."""

import re
import shlex
from contextlib import closing

import pyarrow.parquet as pq
import torch

from fastvideo_core.files.locations import filesystem
from fastvideo_core.models.model import open_model
from fastvideo_core.parts.part import Part
from fastvideo_core.preprocess import guards
from fastvideo_core.preprocess.ledger import Ledger
from fastvideo_core.preprocess.outcome import check_outcome
from fastvideo_core.preprocess.settings import DatasetSettings
from fastvideo_core.preprocess.survey import Survey
from fastvideo_core.preprocess.worker.builder import ShardBuilder
from fastvideo_core.sources.detect import read_entries
from fastvideo_core.store.writer import open_writer
from flows.settings import RerunSettings

SMALL = {"model_path": "tiny", "max_height": 32, "max_width": 32, "num_frames": 9}
NOTHING = {"vae": 0, "text": 0, "clip": 0, "rollout": 0}


def survey_of(source, output, **options):
    settings = DatasetSettings.parse(SMALL | {"input": source, "output_dir": output} | options)
    return Survey(settings, open_model(settings.model_path, settings.cache), read_entries(settings, settings.cache))


def verdicts_of(source, output, **options):
    return {line["file_name"]: line for line in survey_of(source, output, **options).verdict_lines()}


def build(source, output, *, failing=(), only=(), on_cuda=False, judged=False, **options):
    """The run's summary. The shards named in `failing` fail as a whole, as if their tasks had run out of retries."""
    survey = survey_of(source, output, **options)
    guards.check_usable(survey.screening, survey.summary)
    settings = survey.recipe.settings
    with open_writer(survey.storage) as writer:
        ledger = Ledger.opened(survey, survey.recipe.identified(), writer, settings.model_dump(mode="json"), only)
        if ledger.open_jobs:
            ledger.begin(on_cuda=on_cuda)
        with closing(ShardBuilder(ledger.plan.recipe)) as builder:
            for job in ledger.open_jobs:
                if job.name in failing:
                    ledger.fail(job, "the node was lost")
                else:
                    ledger.record(builder.build(builder.stage(job, False) if Part.ROLLOUT in job.recipe.parts else job))
        summary = ledger.commit()
    if judged:
        check_outcome(summary, settings.max_failed)
    return summary


def rerun(output, **options):
    """As `fvflow rerun`: with nothing but what the dataset says of its settings."""
    stored = DatasetSettings.part_of(RerunSettings.parse({"output_dir": str(output)} | options).over_stored())
    settings = stored.model_dump(mode="json")
    return build(settings.pop("input"), settings.pop("output_dir"), **settings)


def advised_rerun(message):
    """The dataset of the `fvflow rerun` with which the message ends, as a shell would read it."""
    (output,) = shlex.split(re.search(r"fvflow rerun (.*)$", str(message))[1])
    return output


def build_prompts(folder, output, word, count=4, **options):
    (folder / "p.txt").write_text("".join(f"{word} {number}\n" for number in range(count)))
    return build(folder / "p.txt", output, preprocess_task="text_only", samples_per_file=1, force=True, **options)


def words_in(dataset):
    return [row["caption"].split()[0] for row in dataset]


def live_files(output, folder="combined_parquet_dataset"):
    fs, path = filesystem(str(output))
    return sorted(name for name in fs.find(f"{path}/{folder}") if name.endswith(".parquet"))


def raw_rows(output, folder="combined_parquet_dataset"):
    """The rows as a reader that knows nothing of fvflow sees them: from every parquet file, with pyarrow."""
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
