"""Tests that sampling settings in a prompt file are not mistaken for descriptive fields and ignored."""

import pytest

from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.inputs.prompts.prompt_file import read_validation_file


@pytest.mark.parametrize(
    ("field", "flag"), [("sampler_name", "--solver"), ("scheduler_type", "--solver"), ("lora_name", "--lora")]
)
def test_setting_column_ending_in_name_or_type_is_rejected_with_the_flag_to_use(tmp_path, field, flag):
    (tmp_path / "p.csv").write_text(f"caption,{field}\na cat,something\n")
    with pytest.raises(RequestError, match=f"has {field}, but .* give {flag}"):
        read_validation_file(str(tmp_path / "p.csv"), Cache())
