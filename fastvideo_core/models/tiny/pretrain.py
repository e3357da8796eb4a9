"""`python -m fastvideo_core.models.tiny.pretrain OUTPUT_DIR` trains the tiny models again."""

import runpy

if __name__ == "__main__":
    runpy.run_module("fastvideo_core.models.families.wan.tiny.pretrain", run_name="__main__")
