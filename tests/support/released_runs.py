"""Makes a training run's folder look as if an earlier release had written it."""

import json

_NEWER_THAN = {2: {"rows", "trained_on", "unscored", "averaged_updates", "files", "defaulted", "cleans_text"}}
_NEWER_THAN[1] = _NEWER_THAN[2] | {"held_out", "dataset_versions", "data_version"}


def as_released(run, format_version=2):
    """Remove the files and fields that this format version did not have. LoRA files keep their headers."""
    if format_version == 1:
        (run / "beginning.json").unlink()
    patterns = ("beginning.json", "checkpoints/*/checkpoint.json", "export*/fvflow.json")
    for path in (path for pattern in patterns for path in run.glob(pattern)):
        record = json.loads(path.read_text())
        path.write_text(json.dumps({name: record[name] for name in record.keys() - _NEWER_THAN[format_version]}))
