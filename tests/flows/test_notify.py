"""Tests --notify against a webhook on loopback."""

import json
import urllib.error

import pytest

from fastvideo_core.errors import WorkError
from fastvideo_core.executor import LocalExecutor
from fastvideo_core.preprocess.stage import preprocess_dataset
from fastvideo_core.summary import StagedSummary
from flows.cli import main
from flows.cli.execution import COMMANDS
from flows.settings import DemoSettings, NightlySettings, PreprocessSettings
from flows.work.jobs import run_job
from tests.support.commands import printed_by
from tests.support.deployments import Server
from tests.support.media import sidecar_folder
from tests.support.processes import fvflow, preprocess
from tests.support.webhooks import create_webhook_block, webhook_receiver

SECRET = "s3cretT0ken"
NOTIFY = ("--notify", "ALERT_URL")


@pytest.fixture
def webhook(monkeypatch):
    with webhook_receiver() as receiver:
        monkeypatch.setenv("ALERT_URL", f"json://127.0.0.1:{receiver.port}/{SECRET}")
        yield receiver


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """A dataset that was built with a flow's settings, which had --notify. Its input is `in` beside it."""
    folder = tmp_path_factory.mktemp("notify")
    values = {"model_path": "tiny", "input": sidecar_folder(folder / "in", 1), "output_dir": folder / "out"}
    values |= {"max_height": 32, "max_width": 32, "num_frames": 9, "notify": "EARLIER_URL"}
    preprocess_dataset(PreprocessSettings.parse(values), LocalExecutor())
    return folder / "out"


def nothing():
    return StagedSummary(output_dir="/out")


def test_every_command_that_may_work_for_minutes_takes_notify():
    without = {name for name, command in COMMANDS.items() if "notify" not in command.flags}
    assert without == {"init", "status", "ssim", "serve"}


@pytest.mark.parametrize("command", [("gc",), ("report", "--previews", "0")])
def test_command_without_workers_sends_its_summary(dataset, webhook, capsys, command):
    assert main([*command, str(dataset), *NOTIFY]) == 0
    (message,) = webhook.messages
    assert message["title"] == f"fvflow {command[0]} finished"
    assert capsys.readouterr().out.strip() in message["message"]


def test_export_that_fails_sends_its_error(tmp_path, webhook):
    error = printed_by("export", tmp_path, *NOTIFY, status=2)["error"]
    (message,) = webhook.messages
    assert error in message["message"]


def test_finished_job_sends_its_summary_without_a_prefect_server(dataset, webhook, capsys):
    assert main(["verify", str(dataset), *NOTIFY]) == 0
    (message,) = webhook.messages
    assert message["title"] == "fvflow verify finished"
    assert capsys.readouterr().out.strip() in message["message"]


def test_job_with_nothing_to_do_sends_one_message(dataset, webhook):
    assert printed_by(*preprocess(dataset.with_name("in"), dataset, *NOTIFY))["reused"] == 1
    (message,) = webhook.messages
    assert f"Folder: {dataset}" in message["message"]


def test_dataset_does_not_store_whom_to_notify(dataset):
    assert [file for file in dataset.rglob("*") if file.is_file() and b"EARLIER_URL" in file.read_bytes()] == []


def test_config_that_is_refused_before_its_flow_sends_the_error(tmp_path, webhook):
    config = {"model_path": "tiny", "output_dir": str(tmp_path), "preprocess": {"input": str(tmp_path / "absent")}}
    (tmp_path / "run.json").write_text(json.dumps(config | {"notify": "ALERT_URL"}))
    error = printed_by("run", tmp_path / "run.json", status=2)["error"]
    (message,) = webhook.messages
    assert message["title"] == "fvflow run failed"
    assert error in message["message"]


def test_interrupted_job_says_what_was_saved(tmp_path, webhook):
    def work():
        interrupt = KeyboardInterrupt()
        interrupt.add_note("Interrupted with a checkpoint at step 7.")
        raise interrupt

    with pytest.raises(KeyboardInterrupt):
        run_job("train", DemoSettings(output_dir=tmp_path, notify="ALERT_URL"), work)
    (message,) = webhook.messages
    assert message["title"] == "fvflow train was stopped"
    assert "checkpoint at step 7" in message["message"]


def test_long_error_is_shortened_to_what_discord_takes(tmp_path, webhook):
    def work():
        raise WorkError("Many clips failed: " + "clip.mp4, " * 1000)

    with pytest.raises(WorkError):
        run_job("curate", DemoSettings(output_dir=tmp_path, notify="ALERT_URL"), work)
    (message,) = webhook.messages
    assert len(message["title"] + message["message"]) < 2000


def test_stages_of_a_job_send_no_messages_of_their_own(tmp_path, webhook):
    settings = DemoSettings(output_dir=tmp_path, notify="ALERT_URL")
    run_job("pipeline", settings, lambda: run_job("train", settings, nothing))
    assert [message["title"] for message in webhook.messages] == ["fvflow pipeline finished"]


def test_nightly_that_passes_sends_nothing(tmp_path, webhook):
    run_job("nightly", NightlySettings(output_dir=tmp_path, notify="ALERT_URL"), nothing)
    assert webhook.messages == []


def test_undelivered_message_is_a_warning_without_the_url(dataset, webhook, capsys, caplog):
    webhook.status = 403
    assert main(["verify", str(dataset), *NOTIFY, "--verbose"]) == 0
    output = "".join(capsys.readouterr()) + caplog.text
    assert "The notification could not be sent" in output
    assert SECRET not in output


@pytest.mark.parametrize(
    ("target", "remedy"),
    [
        (f"json://127.0.0.1/{SECRET}", "it goes in the variable"),
        ("UNSET_URL", "UNSET_URL, which is not set"),
        ("WRONG_URL", "no URL that Apprise knows"),
        ("slack-webhook/alerts", "Set PREFECT_API_URL, or put"),
    ],
)
def test_wrong_target_is_refused_before_any_work_and_without_its_secret(tmp_path, monkeypatch, target, remedy):
    monkeypatch.setenv("WRONG_URL", f"nowhere://{SECRET}")
    error = printed_by("demo", "--output-dir", tmp_path / "demo", "--notify", target, status=2)["error"]
    assert remedy in error
    assert SECRET not in error
    assert list(tmp_path.iterdir()) == []


def test_prefect_refuses_to_store_a_url_as_a_parameter(served):
    with pytest.raises(urllib.error.HTTPError, match="409"):
        served.start("verify", {"output_dir": "/out", "notify": f"json://127.0.0.1/{SECRET}"})


@pytest.mark.slow
def test_command_notifies_a_block_once_with_a_link_to_its_run(dataset, prefect_url, webhook):
    create_webhook_block(Server(prefect_url), "team", webhook.port)
    arguments = preprocess(dataset.with_name("in"), dataset, "--notify", "custom-webhook/team")
    fvflow(*arguments, env={"PREFECT_API_URL": prefect_url})
    (message,) = webhook.messages
    run = Server(prefect_url).request(f"/flow_runs/{message['text'].rpartition('/runs/flow-run/')[2]}")
    assert run["parameters"]["settings"]["output_dir"] == str(dataset)
