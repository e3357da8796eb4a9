"""Tests the dataset reader's limit on open files."""

import pickle

import psutil
import torch

from fastvideo_core import build_row, open_dataset, write_rows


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
