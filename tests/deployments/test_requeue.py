"""What the Slurm script does on a signal, with stand-ins for Slurm's commands, for Ray and for fvflow."""

import os
import re
import signal
from pathlib import Path

import pytest

from tests.support.processes import Run

SCRIPT = Path(__file__).parents[2] / "deployments/slurm/ray.sbatch"
RUNNING = "JobState=RUNNING TimeLimit=04:00:00 PreemptTime=None"
PREEMPTED = RUNNING.replace("None", "2026-01-01T00:00:00")
SAVED = ["started", "saved", "ray ended", "ray ended"]

# Each notes its events in one file. The command takes a while to save, and otherwise ends with what `status` holds.
STAND_INS = {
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
    def __init__(self, folder, state=RUNNING):
        self.folder = folder
        for name, text in STAND_INS.items():
            (folder / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
            (folder / name).chmod(0o755)
        (folder / "job").write_text(state)
        (folder / "events").touch()
        env = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "a,b", "PATH": f"{folder}:{os.environ['PATH']}"}
        super().__init__("run", "config.yaml", env=env, cwd=folder, program=(SCRIPT,))

    def events(self):
        return (self.folder / "events").read_text().splitlines()

    def outcome(self):
        status = self.finish().status
        self.assert_nothing_is_left()
        return status, self.events()


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["script", "group"])
@pytest.mark.parametrize("name", ["the warning", "TERM"])
def test_a_signalled_job_saves_while_ray_is_up_and_then_requeues_itself(tmp_path, send, name):
    options = re.findall(r"(?m)^#SBATCH (.*)", SCRIPT.read_text())
    assert {"--requeue", "--open-mode=append"} <= set(options)
    (warning,) = re.findall(r"--signal=B:(\w+)@\d+", " ".join(options))
    job = Job(tmp_path)
    job.wait_for(job.events)
    send(job.process.pid, signal.Signals["SIG" + name.replace("the warning", warning)])
    assert job.outcome() == (130, [*SAVED, "requeue 7"])


@pytest.mark.parametrize(("number", "state"), [(signal.SIGTERM, "JobState=COMPLETING"), (signal.SIGINT, RUNNING)])
def test_a_cancelled_job_saves_and_stays_cancelled(tmp_path, number, state):
    job = Job(tmp_path, state)
    job.wait_for(job.events)
    job.process.send_signal(number)
    assert job.outcome() == (130, SAVED)


@pytest.mark.parametrize(
    ("status", "state", "then"),
    [(0, RUNNING, []), (1, RUNNING, []), (2, RUNNING, []), (0, PREEMPTED, []), (1, PREEMPTED, ["requeue 7"])],
)
def test_a_command_that_ends_by_itself_is_requeued_only_if_preemption_broke_it_off(tmp_path, status, state, then):
    (tmp_path / "status").write_text(str(status))
    assert Job(tmp_path, state).outcome() == (status, ["started", "ray ended", "ray ended", *then])


def test_a_job_that_is_signalled_while_ray_starts_requeues_without_running_the_command(tmp_path):
    (tmp_path / "starting").touch()
    job = Job(tmp_path)
    job.wait_for(lambda: (tmp_path / "nodes").exists() and (tmp_path / "nodes").read_text() == "\n\n")
    job.process.send_signal(signal.SIGUSR1)
    assert job.outcome() == (130, ["ray ended", "ray ended", "requeue 7"])


def test_a_job_too_short_for_the_warning_works_on(tmp_path):
    job = Job(tmp_path, RUNNING.replace("04:00:00", "00:10:00"))
    job.wait_for(job.events)
    job.process.send_signal(signal.SIGUSR1)
    job.wait_for((tmp_path / "asked").exists)
    (tmp_path / "status").write_text("0")
    assert job.outcome() == (0, ["started", "ray ended", "ray ended"])
