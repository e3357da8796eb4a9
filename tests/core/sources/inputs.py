"""Writing an input, and reading it back as plain values."""

from fastvideo_core.files.cache import Cache
from fastvideo_core.files.fetch import read_bytes
from fastvideo_core.sources.detect import read_entries
from fastvideo_core.sources.settings import SourceSettings


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def read(location, **options):
    """Each entry's name, captions, and its clip's bytes or the reason that it has none."""
    entries = read_entries(SourceSettings(input=location, **options), Cache())
    return sorted(
        (
            each.file_name,
            each.captions,
            read_bytes(each.file, Cache()) if each.file else each.problem and each.problem.reason,
        )
        for each in entries
    )
