"""Tests that shards can be split into partial jobs across workers, and still get the same rows."""

import heapq
from collections import Counter
from dataclasses import replace

import pytest

from fastvideo_core.errors import WorkError
from fastvideo_core.preprocess.jobs import JobQueue, PartialJob, useful_workers
from tests.support.datasets import assert_same_rows, begun, build, plan_of
from tests.support.media import sidecar_folder, write_sample

ROLLOUT_OPTIONS = {"preprocess_task": "ode_trajectory", "num_inference_steps": 4, "guidance_scale": 2}


def simulate_schedule(jobs, workers):
    """Simulate rollouts of one minute each. Return the total minutes and the number of workers used."""
    work = JobQueue(jobs, workers, rollouts=True)
    running = []
    idle = list(range(workers))
    now = 0
    used = set()
    while work.waiting or running:
        while work.waiting and idle:
            minutes = work.samples_finished_by(item := work.waiting.popleft())
            worker = idle.pop()
            used.update([worker] * bool(minutes))
            heapq.heappush(running, (now + minutes, worker, item))
        now, worker, item = heapq.heappop(running)
        idle.append(worker)
        if isinstance(item, PartialJob):
            work.end_partial_job(item, item.subjobs)
    return now, len(used)


@pytest.mark.parametrize(("prompts", "per_file", "minutes"), [(64, None, 1), (65 * 64, 64, 65)])
def test_rollouts_are_spread_evenly_over_64_workers(tmp_path, prompts, per_file, minutes):
    (tmp_path / "p.txt").write_text("".join(f"prompt {number}\n" for number in range(prompts)))
    jobs = plan_of(tmp_path / "p.txt", tmp_path / "out", **ROLLOUT_OPTIONS, samples_per_file=per_file).jobs
    assert useful_workers(jobs, rollouts=True) >= 64
    assert useful_workers(jobs, rollouts=False) == len(jobs)  # their captions are not worth a worker each
    assert simulate_schedule(jobs, 64) == (minutes, 64)


def build_in_partial_jobs(source, output, workers, *, failing=(), **options):
    """Run the job queue as the flow would. Return the summary, and each partial job's count of samples by file."""
    calls = []
    with begun(source, output, **options) as (version, builder):
        jobs = version.plan.jobs
        for rollouts in (False, True):
            work = JobQueue(jobs, workers, rollouts=rollouts)
            jobs = []
            while work.waiting:
                if isinstance(item := work.waiting.popleft(), PartialJob):
                    calls.append(Counter(sample.file_name for sample in item.samples))
                    is_lost = calls[-1].keys() & failing
                    work.end_partial_job(
                        item, WorkError("lost") if is_lost else builder.precompute_each(item.subjobs, rollouts)
                    )
                elif item.recipe.has("rollout") and not rollouts:
                    jobs.append(builder.precompute(item, rollouts=False))
                else:
                    version.record(builder.build(item))
        return version.commit({}).model_dump(), calls


@pytest.mark.parametrize("options", [{}, ROLLOUT_OPTIONS], ids=["t2v", "ode"])
def test_partial_jobs_give_the_same_rows_and_encoder_calls_as_whole_shards(tmp_path, options):
    write_sample(clips := sidecar_folder(tmp_path / "in", 3), "static.mp4", "static", count=1)
    summary, calls = build_in_partial_jobs(clips, tmp_path / "out", 4, **options)
    whole = build(clips, tmp_path / "fresh", **options)
    assert len(calls) == (6 if options else 3)
    assert summary["shards"] == 1
    assert summary["rejected"] == 1
    assert summary["encoded"] == whole["encoded"]
    assert_same_rows(tmp_path / "out", tmp_path / "fresh")
    assert len(list((tmp_path / "out/_fvflow/staged/parts").iterdir())) == bool(options)  # the negative prompt


def test_failed_partial_job_fails_only_its_samples(tmp_path):
    summary, _ = build_in_partial_jobs(sidecar_folder(tmp_path / "in", 3), tmp_path / "out", 4, failing={"1.mp4"})
    assert summary["rows"] == 2
    assert summary["failed"] == 1
    assert summary["examples"]["failed"] == "1.mp4: WorkError: lost"
    assert build(tmp_path / "in", tmp_path / "out")["encoded"]["vae"] == 1


def test_all_windows_of_a_video_go_to_one_worker_even_across_shards(tmp_path):
    for name, windows in {"a.mp4": 2, "b.mp4": 2, "long.mp4": 7}.items():
        write_sample(tmp_path / "in", name, name, count=9 * windows)
    options = {"clips_per_video": 9, "samples_per_file": 3}
    jobs = plan_of(tmp_path / "in", tmp_path / "out", **options).jobs
    assert ["".join(each.file_name[0] for each in job.samples) for job in jobs] == ["aa", "bbl", "lll", "lll"]
    summary, calls = build_in_partial_jobs(tmp_path / "in", tmp_path / "out", 2, **options)
    assert calls == [{"long.mp4": 7}]
    assert summary["encoded"]["vae"] == 11
    build(tmp_path / "in", tmp_path / "fresh", **options)
    assert_same_rows(tmp_path / "out", tmp_path / "fresh")


def test_job_with_mostly_reusable_rows_is_not_split(tmp_path):
    build(clips := sidecar_folder(tmp_path / "in", 3), tmp_path / "out")
    (clips / "0.txt").write_text("another caption")
    (job,) = plan_of(clips, tmp_path / "out").jobs
    assert list(JobQueue([job], 8, rollouts=False).waiting) == [job]
    assert len(JobQueue([replace(job, reusable_parts={})], 8, rollouts=False).waiting) == 3
