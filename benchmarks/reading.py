"""Decoding a window of a clip, and reading random rows."""

import importlib
import random
import sys
from pathlib import Path

import av
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.measure import peak_mb
from benchmarks.race import largest_difference, race, report
from benchmarks.wan import Scale
from fastvideo_core import collate, open_dataset, write_rows
from fastvideo_core.files.listing import stat
from fastvideo_core.media.decoder import Decoders
from fastvideo_core.media.pixels import read_window
from fastvideo_core.media.probe import Window
from fastvideo_core.models.tiny.demo import DEMO_SCENES

_READS = 8


def decoding(root: Path, _: Scale) -> None:
    """Time reading 77 frames at 16 fps from 15 s of 832x480 at 30 fps, against decoding the whole video."""
    path = root / "long.mp4"
    picture = DEMO_SCENES[0].render(1, 64)[0].repeat(21, axis=0).repeat(21, axis=1)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=30, width=832, height=480, options={"preset": "veryfast"})
        for shift in range(450):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture[:480, shift : shift + 832]), format="rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())

    def decode_everything(_: int) -> torch.Tensor:
        with av.open(str(path)) as container:
            container.streams.video[0].thread_type = "AUTO"
            frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
        return torch.from_numpy(frames[np.arange(77) * 30 // 16]).permute(0, 3, 1, 2)

    file = stat(str(path))
    assert file
    with Decoders() as decoders:
        decoders.probe(file)
        implementations = {
            "ours": lambda _: read_window(decoders, file, Window(0, 77, 480, 832, 16), is_image=False),
            "full decode": decode_everything,
        }
        results = race(implementations, 5)
        decoder = max(peak_mb(child.pid) for child in psutil.Process().children())
    report("decoding 77 frames", results, largest_difference([results["ours"].output], [results["full decode"].output]))
    print(f"  the decoder's process takes {decoder:.0f} MB more")


def rows(root: Path, _: Scale) -> None:
    """Time random reads of 480p, 77-frame rows from the page cache, against FastVideo's reader.

    FastVideo writes each file as one zstd-compressed row group.

    Its reader decompresses the whole file for each row, so our lead grows with the rows in a file. Our read has little
    left to cut: the tensor shares Arrow's buffer, and most of Arrow's time goes to the checksums that catch damaged
    rows.
    """
    if not Path(sys.prefix, "oracle", "fastvideo").is_dir():
        return print("random row reads: skipped, since FastVideo's reader is not installed. `make bench` installs it.")
    for count in (64, 8):  # FastVideo's default rows per file, and the number in its examples
        _rows_of_one_file(root / f"rows-{count}", count)


def _rows_of_one_file(root: Path, count: int) -> None:
    schemas, reader = importlib.import_module("tests.support.fastvideo").load_reader()
    random_rows = (
        {"id": str(at), "vae_latent": torch.randn(16, 20, 60, 104), "text_embedding": torch.randn(60, 4096)}
        for at in range(count)
    )
    write_rows(root / "ours/rows.parquet", "t2v", random_rows)
    (root / "theirs").mkdir()
    table = pq.read_table(root / "ours/rows.parquet").select(schemas.pyarrow_schema_t2v.names)
    pq.write_table(
        table.cast(pa.schema(schemas.pyarrow_schema_t2v)).combine_chunks(),
        root / "theirs/rows.parquet",
        compression="zstd",
    )
    del table
    ours = open_dataset(root / "ours")
    theirs = reader(str(root / "theirs"), 1, schemas.pyarrow_schema_t2v)
    order = random.Random(0).sample(range(count), _READS)
    implementations = {
        "ours": lambda _: [collate([ours[at]])["vae_latent"][0, 0, 0].clone() for at in order],
        "FastVideo 0.2.1": lambda _: [theirs.__getitems__([at])["vae_latent"][0, 0, 0].clone() for at in order],
    }
    results = race(implementations, 3)
    report(
        f"{_READS} random rows, {count} to a file",
        results,
        largest_difference(*(each.output for each in results.values())),
    )
