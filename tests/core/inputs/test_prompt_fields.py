"""Which fields of a prompt file only describe their row."""

import pytest

from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.inputs.prompts.prompt_file import read_validation_file


@pytest.mark.parametrize(
    ("field", "flag"), [("sampler_name", "--solver"), ("scheduler_type", "--solver"), ("lora_name", "--lora")]
)
def test_a_setting_whose_name_ends_like_a_description_is_refused(tmp_path, field, flag):
    (tmp_path / "p.csv").write_text(f"caption,{field}\na cat,something\n")
    with pytest.raises(RequestError, match=f"has {field}, but .* give {flag}"):
        read_validation_file(str(tmp_path / "p.csv"), Cache())
