"""Tests that messages name settings as a deployment's form labels them."""

import pytest

from flows.settings import GenerateSettings, NightlySettings, PipelineSettings, TrainFlowSettings
from tasks.ui.wording import FormWording


@pytest.mark.parametrize(
    ("settings", "message", "expected"),
    [
        (GenerateSettings, "Give --prompt or --prompt-file.", 'Give "Prompt" or "Prompt File".'),
        (TrainFlowSettings, "Give --gpu-memory 24.", 'Give "Gpu Memory" 24. "Gpu Memory" is under More settings.'),
        (TrainFlowSettings, "lora_rank is too low.", '"Lora Rank" is too low.'),
        (PipelineSettings, "Lower --learning-rate.", 'Lower "Learning Rate". "Learning Rate" is under train.'),
        (
            NightlySettings,
            "It differs. Run again with --accept: fvflow nightly --output-dir /out --accept",
            'It differs. Run again with "Accept": fvflow nightly --output-dir /out --accept',
        ),
        (
            TrainFlowSettings,
            "Raise --retries. Or else: fvflow rerun /out",
            'Raise "Retries". "Retries" is under More settings. Or else: fvflow rerun /out',
        ),
        (TrainFlowSettings, "The same command goes on from there.", '"Retry" goes on from there.'),
    ],
)
def test_a_setting_gets_its_label_and_the_way_to_its_field(settings, message, expected):
    assert FormWording(settings).reword(message) == expected


@pytest.mark.parametrize(
    "message",
    [
        "Use --storage-dtype bfloat16.",  # no field of this form
        "Run `fvflow generate --model-path BASE` once.",
        "Cannot read /data/--seed/output_dir, output_dir/a.mp4 or data_path.csv.",
        "The column 'data_path' is empty.",
        "To try again: fvflow rerun '/my data_path --seed'",
    ],
)
def test_commands_paths_and_other_flags_are_left_alone(message):
    assert FormWording(TrainFlowSettings).reword(message) == message


def test_a_stages_message_leads_only_to_that_stages_field():
    wording = FormWording(PipelineSettings).for_stage("validate")
    assert wording.reword("Lower --max-samples.") == 'Lower "Max Samples". "Max Samples" is under validation.'
