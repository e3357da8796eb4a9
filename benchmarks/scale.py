"""Times preprocessing 100,000 prompts in 1,000 shards on embedded Prefect and Ray, and an unchanged rerun."""

import tempfile
from pathlib import Path

from benchmarks.measure import measure, write_prompts

PROMPTS = 100_000
PER_SHARD = 100


def main(root: Path) -> None:
    flags = ["--input", write_prompts(root / "prompts.txt", PROMPTS), "--output-dir", root / "out"]
    flags += ["--preprocess-task", "text_only", "--samples-per-file", str(PER_SHARD)]
    first, again = (measure("preprocess", *flags, cache=root / "cache") for _ in range(2))
    assert first.summary["written"] == PROMPTS
    assert first.summary["shards"] == PROMPTS // PER_SHARD
    assert again.summary["reused"] == PROMPTS
    assert again.summary["version"] == first.summary["version"]
    print(f"first run       {first}")
    print(f"unchanged rerun {again}; {again.seconds / first.seconds:.1%} of the first")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
