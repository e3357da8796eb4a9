import pickle

import psutil
import torch

from fastvideo_core import build_row, open_dataset, write_rows


def test_a_dataset_of_many_files_keeps_only_the_last_read_ones_open(tmp_path):
    def opened():
        return {int(file.path[-11:-8]) for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))}

    for number in range(70):
        row = build_row("text_only", id=str(number), caption="a", text_embedding=torch.zeros(1, 2))
        write_rows(tmp_path / f"{number:03d}.parquet", "text_only", [row])
    dataset = open_dataset(tmp_path)
    order = [*range(64), 0, *range(64, 70)]
    assert [dataset[position]["id"] for position in order] == list(map(str, order))
    assert opened() == {0, *range(7, 70)}
    copy = pickle.loads(pickle.dumps(dataset))
    dataset.close()
    assert opened() == set()
    assert copy[3]["id"] == "3"
