"""Tests the dataset reader's limit on open files."""

import pickle

import psutil
import torch

from fastvideo_core import build_row, open_dataset, write_rows
from tests.support.datasets import build
from tests.support.media import sidecar_folder


def test_reader_keeps_only_the_64_most_recently_used_files_open(tmp_path):
    def open_file_numbers():
        return {int(file.path[-11:-8]) for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))}

    for number in range(70):
        row = build_row("text_only", id=str(number), caption="a", text_embedding=torch.zeros(1, 2))
        write_rows(tmp_path / f"{number:03d}.parquet", "text_only", [row])
    dataset = open_dataset(tmp_path)

    # File 0 is read again before the limit is passed, so files 1 to 6 are the least recently used.
    order = [*range(64), 0, *range(64, 70)]
    assert [dataset[position]["id"] for position in order] == list(map(str, order))
    assert open_file_numbers() == {0, *range(7, 70)}

    # Closing releases every file, and a pickled copy still reads.
    copy = pickle.loads(pickle.dumps(dataset))
    dataset.close()
    assert open_file_numbers() == set()
    assert copy[3]["id"] == "3"


def test_dataset_in_a_folder_named_like_a_parquet_file_is_read_by_its_manifest(tmp_path):
    version = build(sidecar_folder(tmp_path / "in", 1), tmp_path / "clips.parquet")["version"]
    assert len(open_dataset(tmp_path / "clips.parquet", version=version)) == 1
