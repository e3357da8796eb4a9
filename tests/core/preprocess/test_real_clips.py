"""Tests preprocessing on real footage at Wan's training resolution."""

import pytest

from tests.support import reference
from tests.support.datasets import build, raw_rows


@pytest.mark.slow
def test_latents_of_real_clips_match_diffusers_at_full_size(tmp_path, real_clips):
    build(real_clips / "validation.json", tmp_path, max_height=480, max_width=832, num_frames=77)
    rows = raw_rows(tmp_path)
    assert [row["vae_latent"].shape for row in rows] == [(16, 20, 60, 104)] * 3
    for row in rows:
        reference.assert_close(
            row["vae_latent"], reference.posterior(reference.frames(real_clips / row["file_name"], 77)).mean[0]
        )
