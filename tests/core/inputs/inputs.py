"""Helpers that write test inputs and read them back as plain values."""

import io
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq

from fastvideo_core.files.cache import Cache
from fastvideo_core.files.fetch import read_bytes
from fastvideo_core.inputs.detect import read_entries
from fastvideo_core.inputs.entry import UnusedFiles
from fastvideo_core.inputs.settings import SourceSettings


def parquet(rows):
    """Return the bytes of a parquet file with these rows."""
    stream = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), stream)
    return stream.getvalue()


def tar(files):
    """Return the bytes of a tar archive of `files`, which maps names to bytes."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return stream.getvalue()


def write(root, files):
    """Write `files`, which maps relative paths to text or bytes, under `root`. Return `root`."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def read(location, **options):
    """Return (file name, captions, clip bytes or the reason for having none) for each entry, sorted."""
    entries = read_entries(SourceSettings(input=location, **options), Cache())
    return sorted(
        (
            each.file_name,
            each.captions,
            read_bytes(each.file, Cache()) if each.file else each.problem and each.problem.reason,
        )
        for each in entries
        if not each.is_unused
    )


def unused(location, **options):
    """Return the names of the input's unused files, grouped by reason."""
    return UnusedFiles.of(read_entries(SourceSettings(input=location, **options), Cache())).names
