"""Tests how the Slurm script handles signals, using fakes for Slurm's commands, Ray and fvflow."""

import os
import re
import signal
from pathlib import Path

import pytest

from tests.support.processes import Run

SCRIPT = Path(__file__).parents[2] / "deployments/slurm/ray.sbatch"
RUNNING = "JobState=RUNNING TimeLimit=04:00:00 PreemptTime=None"
PREEMPTED = RUNNING.replace("None", "2026-01-01T00:00:00")
EVENTS_OF_A_CLEAN_STOP = ["started", "saved", "ray ended", "ray ended"]

# Each fake appends its events to the file `events`. The fake fvflow takes a moment to save on SIGTERM. Without a
# signal, it waits for the file `status` and exits with the number in that file.
FAKE_COMMANDS = {
    "scontrol": """
        case "$1 $2" in
          "show hostnames") tr , "\\n" <<<"$3" ;;
          "show job") cat job; echo >>asked ;;
          *) echo "$*" >>events ;;
        esac""",
    "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
    "ray": "trap 'echo ray ended >>events; exit' TERM; echo >>nodes; while sleep 0.05; do :; done",
    "python": """
        [[ $2 == *"import ray"* ]] || exec echo 127.0.0.1
        until [[ -e nodes && $(wc -l <nodes) == 2 && ! -e starting ]]; do sleep 0.05; done""",
    "fvflow": """
        trap 'sleep 0.3; echo saved >>events; exit 130' TERM
        echo started >>events
        until [[ -s status ]]; do sleep 0.05; done
        exit "$(<status)"
    """,
}


class Job(Run):
    """The Slurm script, running against the fake commands. `state` is what `scontrol show job` prints."""

    def __init__(self, folder, state=RUNNING):
        self.folder = folder
        for name, text in FAKE_COMMANDS.items():
            (folder / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
            (folder / name).chmod(0o755)
        (folder / "job").write_text(state)
        (folder / "events").touch()
        env = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "a,b", "PATH": f"{folder}:{os.environ['PATH']}"}
        super().__init__("run", "config.yaml", env=env, cwd=folder, program=(SCRIPT,))

    def events(self):
        return (self.folder / "events").read_text().splitlines()

    def outcome(self):
        """Wait for the script to exit, and return its exit status and the recorded events."""
        status = self.finish().status
        self.assert_nothing_is_left()
        return status, self.events()


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["script", "group"])
@pytest.mark.parametrize("name", ["the warning", "TERM"])
def test_signalled_job_saves_before_ray_stops_and_then_requeues(tmp_path, send, name):
    options = re.findall(r"(?m)^#SBATCH (.*)", SCRIPT.read_text())
    assert {"--requeue", "--open-mode=append"} <= set(options)
    (warning,) = re.findall(r"--signal=B:(\w+)@\d+", " ".join(options))
    job = Job(tmp_path)
    job.wait_for(job.events)
    send(job.process.pid, signal.Signals["SIG" + name.replace("the warning", warning)])
    assert job.outcome() == (130, [*EVENTS_OF_A_CLEAN_STOP, "requeue 7"])


@pytest.mark.parametrize(("number", "state"), [(signal.SIGTERM, "JobState=COMPLETING"), (signal.SIGINT, RUNNING)])
def test_cancelled_job_saves_and_is_not_requeued(tmp_path, number, state):
    job = Job(tmp_path, state)
    job.wait_for(job.events)
    job.process.send_signal(number)
    assert job.outcome() == (130, EVENTS_OF_A_CLEAN_STOP)


@pytest.mark.parametrize(
    ("status", "state", "then"),
    [(0, RUNNING, []), (1, RUNNING, []), (2, RUNNING, []), (0, PREEMPTED, []), (1, PREEMPTED, ["requeue 7"])],
)
def test_command_that_exits_on_its_own_is_requeued_only_if_it_failed_under_preemption(tmp_path, status, state, then):
    (tmp_path / "status").write_text(str(status))
    assert Job(tmp_path, state).outcome() == (status, ["started", "ray ended", "ray ended", *then])


def test_a_job_that_is_signalled_while_ray_starts_requeues_without_running_the_command(tmp_path):
    (tmp_path / "starting").touch()
    job = Job(tmp_path)
    job.wait_for(lambda: (tmp_path / "nodes").exists() and (tmp_path / "nodes").read_text() == "\n\n")
    job.process.send_signal(signal.SIGUSR1)
    assert job.outcome() == (130, ["ray ended", "ray ended", "requeue 7"])


def test_job_with_a_short_time_limit_ignores_the_time_limit_warning(tmp_path):
    job = Job(tmp_path, RUNNING.replace("04:00:00", "00:10:00"))
    job.wait_for(job.events)
    job.process.send_signal(signal.SIGUSR1)
    job.wait_for((tmp_path / "asked").exists)
    (tmp_path / "status").write_text("0")
    assert job.outcome() == (0, ["started", "ray ended", "ray ended"])
