"""The mp4 files that fvflow writes."""

import os
import subprocess
import sys

WRITE_CLIPS = (
    "import sys; from fastvideo_core.evaluation.nightly.cases import write_tiny_clips as write; write(sys.argv[1])"
)


def test_same_frames_give_the_same_file_whatever_the_memory_held(tmp_path):
    """A clip's bytes seed its rollout, so a nightly whose clips varied would report a regression."""

    def clips(filler):
        env = os.environ | {"MALLOC_PERTURB_": filler}  # glibc fills each new allocation from this byte
        subprocess.run([sys.executable, "-c", WRITE_CLIPS, tmp_path / filler], env=env, check=True)
        return {path.name: path.read_bytes() for path in (tmp_path / filler).glob("*.mp4")}

    first = clips("255")
    assert len(first) == 2
    assert clips("85") == first
