"""Tests `PackedDataset`: resuming, sharding across ranks, group weights, token limits and parquet sources."""

import copy
import json
import random
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torchdata.stateful_dataloader import StatefulDataLoader

import fastvideo_core
from fastvideo_core import Lazy, PackedDataset, Sample, Text, VaeVideo, write_rows
from fastvideo_core.errors import RequestError
from tests.core.packing.examples import (
    BEGIN,
    CLOSE,
    END,
    NO_DROPOUT,
    OPEN,
    TOKENS,
    config_of,
    contents,
    dataset_of,
    latent,
    mixed_samples,
    texts,
)

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")

TOKENIZER = Path(fastvideo_core.__file__).parent / "models/tiny/weights/t2v/tokenizer"
PIECES = [piece for piece, _ in json.loads((TOKENIZER / "tokenizer.json").read_text())["model"]["vocab"]]
RED_DISC_TOKENS = [PIECES.index("▁red"), PIECES.index("▁disc")]


def ids_in(packs):
    return [id for pack in packs for id in pack.sample_ids]


def two_group_dataset(rank=0, world_size=1, **options):
    groups = {"a": {"weight": 3}, "b": {"mandatory": True, "kind": "understanding"}}
    defaults = {"max_tokens": 96, "look_ahead": 6, "balance_packs": 3, "dropout": {"text": 0.5}}
    sources = {"a": mixed_samples("a", 41), "b": mixed_samples("b", 7)}
    return PackedDataset(config_of(groups, **defaults | options), sources, rank=rank, world_size=world_size)


def loader_of(dataset, workers):
    return StatefulDataLoader(dataset, batch_size=None, num_workers=workers)


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "rank", "ranks"), [(0, 0, 1), (0, 1, 2), (2, 0, 2), (2, 1, 2)])
def test_resumed_loader_yields_the_same_packs_as_an_uninterrupted_loader(workers, rank, ranks):
    loader = loader_of(two_group_dataset(rank, ranks), workers)
    packs = []
    states = []
    for pack in islice(loader, 16):
        packs.append(contents(pack))
        states.append(loader.state_dict())
    assert len({json.dumps(pack["sample_ids"]) for pack in packs}) == 16
    for stop in (1 + 6 * rank,) if workers else range(1, 12):
        resumed = loader_of(two_group_dataset(rank, ranks), workers)
        resumed.load_state_dict(states[stop - 1])
        assert contents(list(islice(resumed, 2))) == packs[stop : stop + 2]
        again = loader_of(two_group_dataset(rank, ranks), workers)
        again.load_state_dict(resumed.state_dict())
        assert contents(list(islice(again, 14 - stop))) == packs[stop + 2 :]


def test_finite_dataset_resumes_from_json_state_at_every_pack():
    expected = contents(list(two_group_dataset(1, 2, epochs=2)))
    reader = iter(two_group_dataset(1, 2, epochs=2))
    for stop in range(len(expected) + 1):
        resumed = iter(two_group_dataset(1, 2, epochs=2))
        resumed.load_state_dict(json.loads(json.dumps(reader.state_dict())))
        assert contents(list(resumed)) == expected[stop:]
        next(reader, None)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"rank": 1, "world_size": 2}, "reader: worker 0 of 1 on rank 0 of 2 then, and worker 0 of 1 on rank 1 of 2"),
        ({"world_size": 3}, "on rank 0 of 3 now"),
        ({"world_size": 2, "seed": 1}, "differs in its seed: 0 then, and 1 now"),
        ({"world_size": 2, "max_tokens": 90}, "differs in its max_tokens: 96 then, and 90 now"),
    ],
)
def test_state_from_another_rank_or_config_is_rejected(other, message):
    with pytest.raises(RequestError, match=message):
        iter(two_group_dataset(**other)).load_state_dict(iter(two_group_dataset(0, 2)).state_dict())


def test_state_from_different_data_is_rejected():
    def reader_of(lengths):
        return iter(
            PackedDataset(config_of({"a": {}}, max_tokens=10), {"a": texts("a", lengths)}, rank=0, world_size=2)
        )

    first = reader_of([5] * 9)
    longer = reader_of([6] * 9)
    next(first)
    with pytest.raises(RequestError, match="group sizes: a 9 then, and a 8 now"):
        reader_of([5] * 8).load_state_dict(first.state_dict())
    longer.load_state_dict(first.state_dict())
    with pytest.raises(RequestError, match="has 6 tokens, and had 5"):
        next(longer)


def test_run_stopped_by_an_oversized_sample_can_resume_and_skip_it():
    samples = texts("a", [5] * 40 + [11])
    stopped = iter(dataset_of(samples, max_tokens=10, look_ahead=1, epochs=1))
    seen = [next(stopped)]
    state = stopped.state_dict()
    with pytest.raises(RequestError, match=r"Sample 40 of 'all' \(id a40\) has 11 tokens, .* `oversized: skip`"):
        list(stopped)
    resumed = iter(dataset_of(samples, max_tokens=10, look_ahead=1, epochs=1, oversized="skip"))
    resumed.load_state_dict(state)
    assert sorted(ids_in([*seen, *resumed])) == sorted(f"a{at}" for at in range(40))


def test_ranks_and_workers_together_yield_the_same_samples_as_a_single_process():
    samples = mixed_samples("a", 50)
    config = config_of({"a": {}}, max_tokens=64, epochs=1, dropout={"text": 0.5})

    def occurrences(packs):
        """Return (sample id, timesteps) for every sample in the packs, sorted."""
        found = []
        for pack in packs:
            timesteps = torch.zeros(pack.tokens).index_put((pack.vae.indexes,), pack.vae.timesteps)
            found += zip(pack.sample_ids, contents(timesteps.split(pack.sample_lengths)), strict=True)
        return sorted(found)

    ranks = [PackedDataset(config, {"a": samples}, rank=rank, world_size=3) for rank in range(3)]
    shared = occurrences(pack for dataset in ranks for pack in loader_of(dataset, 2))
    assert [id for id, _ in shared] == sorted(sample.id for sample in samples)
    assert shared == occurrences(PackedDataset(config, {"a": samples}))


def test_rank_is_read_from_the_process_group():
    dist.init_process_group("fake", rank=2, world_size=3, store=FakeStore())
    try:
        dataset = two_group_dataset(None, None, epochs=1)
    finally:
        dist.destroy_process_group()
    assert ids_in(dataset) == ids_in(two_group_dataset(2, 3, epochs=1)) != ids_in(two_group_dataset(0, 3, epochs=1))


def test_rank_is_read_from_torchrun_variables_without_a_process_group(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert ids_in(two_group_dataset(None, None, epochs=1)) == ids_in(two_group_dataset(1, 2, epochs=1))


def test_rank_outside_the_world_size_is_rejected():
    with pytest.raises(RequestError, match="rank is 2 and world_size is 2"):
        two_group_dataset(2, 2)


def test_balancing_reduces_idle_time_across_independent_ranks():
    draws = random.Random(0)
    samples = texts("a", [draws.choice([4, 6, 12, 20, 40, 60, 90]) for _ in range(500)])

    def idle_fraction(**options):
        config = config_of({"a": {}}, max_tokens=100, **options)
        ranks = [islice(PackedDataset(config, {"a": samples}, rank=rank, world_size=4), 48) for rank in range(4)]
        costs = [[sum(n * n for n in pack.sample_lengths) for pack in step] for step in zip(*ranks, strict=True)]
        return 1 - sum(map(sum, costs)) / sum(4 * max(step) for step in costs)

    assert idle_fraction() < 0.6 * idle_fraction(balance_packs=1)


def test_packing_is_independent_of_global_random_state():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    first = contents(list(islice(two_group_dataset(), 5)))
    assert states() == before
    random.random(), np.random.random(), torch.rand(1)
    assert contents(list(islice(two_group_dataset(), 5))) == first
    assert contents(list(islice(two_group_dataset(seed=1), 5))) != first


def test_dataset_does_not_modify_its_config_and_can_be_iterated_twice():
    config = config_of({"a": {"weight": 2, "mandatory": True}}, epochs=1)
    sources = {"a": texts("a", [3, 4])}
    original = copy.deepcopy(config)
    dataset = PackedDataset(config, sources)
    assert config == original
    assert sorted(ids_in(dataset)) == sorted(ids_in(dataset)) == ["a0", "a1"]


def test_epoch_includes_every_sample_of_every_source_in_a_group_once():
    sources = {"a": texts("a", [3, 3]), "b": texts("b", [4]), "c": texts("c", [5, 5])}
    config = {"groups": {"all": {"datasets": [{"source": name} for name in sources]}}, "tokens": TOKENS, "epochs": 1}
    assert sorted(ids_in(PackedDataset(config, sources))) == ["a0", "a1", "b0", "c0", "c1"]


def test_group_weights_set_the_share_of_samples():
    config = config_of({"a": {"weight": 0.75}, "b": {"weight": 0.25}}, max_tokens=100, look_ahead=8)
    seen = ids_in(islice(PackedDataset(config, {"a": texts("a", [3] * 5), "b": texts("b", [30] * 50)}), 100))
    assert Counter(id[0] for id in seen)["a"] / len(seen) == pytest.approx(0.75, abs=0.01)


def test_rare_group_is_in_every_pack_only_when_mandatory_or_its_kind_is_required():
    def share_of_mixed_packs(rare, **options):
        config = config_of({"a": {"weight": 99}, "b": {"kind": "understanding"} | rare}, max_tokens=20, **options)
        packs = list(islice(PackedDataset(config, {"a": texts("a", [5] * 9), "b": texts("b", [5] * 9)}), 50))
        kinds = [kind for pack in packs for kind in pack.sample_kinds]
        assert kinds == ["understanding" if id[0] == "b" else "generation" for id in ids_in(packs)]
        return sum(len(set(pack.sample_kinds)) == 2 for pack in packs) / 50

    assert share_of_mixed_packs({}) < 0.1
    assert share_of_mixed_packs({"mandatory": True}) == share_of_mixed_packs({}, require_both_kinds=True) == 1


@pytest.mark.parametrize(("oversized", "message"), [("error", "has 30 tokens"), ("skip", "Nothing in the group 'b'")])
def test_mandatory_group_with_no_sample_that_fits_is_an_error(oversized, message):
    config = config_of({"a": {}, "b": {"mandatory": True}}, max_tokens=20, oversized=oversized)
    with pytest.raises(RequestError, match=message):
        next(iter(PackedDataset(config, {"a": texts("a", [5]), "b": texts("b", [30])})))


def test_max_loss_tokens_limits_each_pack():
    samples = texts("answer", [6] * 8, loss=True) + texts("plain", [6] * 8)
    packs = list(dataset_of(samples, max_tokens=60, max_loss_tokens=12, epochs=1))

    # Each answer has 5 loss tokens, so two fit under the limit of 12.
    assert max(len(pack.text.labels) for pack in packs) == 10
    assert len(ids_in(packs)) == 16
    with pytest.raises(RequestError, match="5 tokens with a text loss, over the limit of 4"):
        list(dataset_of(samples, max_loss_tokens=4))


def test_skipped_sample_is_logged_once_and_listed_in_every_epoch(caplog):
    packs = list(dataset_of(texts("a", [5, 9, 5]), max_tokens=20, max_sample_tokens=8, oversized="skip", epochs=2))
    assert sorted(ids_in(packs)) == ["a0", "a0", "a2", "a2"]
    assert [id for pack in packs for id in pack.skipped] == ["a1", "a1"]
    (warning,) = caplog.messages
    assert "(id a1) has 9 tokens, over the limit of 8. Shorten it, or raise max_sample_tokens" in warning


def test_sample_is_oversized_even_when_dropout_would_make_it_fit():
    sample = Sample("a", [Text([7] * 20, droppable=True), VaeVideo(latent=latent(), role="target")])
    with pytest.raises(RequestError, match="has 25 tokens"):
        list(dataset_of([sample], max_tokens=10, dropout={"text": 1}))


def test_lazy_tensor_is_loaded_once_and_only_when_its_pack_is_built():
    reads = []

    def sample(id):
        return Sample(id, [VaeVideo(latent=Lazy((2, 1, 2, 2), lambda: reads.append(id) or latent()))])

    pack = next(iter(dataset_of([sample(str(at)) for at in range(100)], max_tokens=9)))
    assert reads == list(pack.sample_ids)
    assert len(reads) == 3


def test_stop_iteration_from_a_source_is_not_treated_as_the_end_of_the_data():
    class Exhausted(list):
        def __getitem__(self, position):
            return next(iter(()))

    with pytest.raises(RuntimeError, match="Sample 0 of 'all' raised StopIteration"):
        list(dataset_of(Exhausted([None])))


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ({"clip": texts("a", [3])}, "no source 'clips'. Did you mean 'clip'?"),
        ({"clips": []}, "'clips' has no samples"),
        ({"clips": iter(texts("a", [3]))}, "__len__ and __getitem__"),
        ({"clips": [{"ids": [1]}]}, "Sample 0 of 'clips': It is of type dict"),
        ({"clips": texts("a", [3]), "extra": texts("b", [3])}, "No group has the source 'extra'"),
    ],
)
def test_invalid_source_is_rejected_by_name(sources, message):
    with pytest.raises(RequestError, match=message):
        list(PackedDataset(config_of({"clips": {}}), sources))


def write_clips(path, shapes, schema="t2v", **options):
    """Write one row for each latent shape. Its latent and CLIP feature are filled with the row number."""
    rows = []
    for at, shape in enumerate(shapes):
        row = {
            "id": str(at),
            "caption": "red disc",
            "text_embedding": np.ones((2, 4)),
            "vae_latent": np.full(shape, at),
        }
        i2v = {"first_frame_latent": np.zeros(shape), "clip_feature": np.full((5, 3), at)}
        rows.append(row | i2v if schema == "i2v" else row)
    write_rows(f"{path}/part.parquet", schema, rows, **options)
    return str(path)


def parquet_dataset(groups, **options):
    tokens = TOKENS | {"unconditional": "<unk>"}
    config = {"groups": groups, "tokenizer": str(TOKENIZER), "tokens": tokens, "dropout": NO_DROPOUT, "epochs": 1}
    return PackedDataset(config | options)


def test_parquet_clips_and_stills_of_any_size_become_captioned_targets(tmp_path):
    shapes = [(2, 3, 4, 6), (2, 1, 8, 8), (2, 2, 2, 2)]
    entry = {"path": write_clips(tmp_path, shapes), "task": "edit", "frame_condition_idx": 0}
    dataset = parquet_dataset({"clips": {"datasets": [entry]}})
    (pack,) = copy.deepcopy(dataset)  # it must survive being sent to a spawned worker
    order = list(map(int, pack.sample_ids))
    assert sorted(order) == [0, 1, 2]
    assert contents(pack.vae.tensors) == contents([torch.full(shapes[at], float(at)) for at in order])
    assert pack.text.ids.tolist() == [BEGIN, *RED_DISC_TOKENS, END, OPEN, CLOSE] * 3

    # A latent has one token per 2x2 patch. The videos' first frames are conditions and have no loss.
    assert len(pack.vae.indexes) == 18 + 16 + 2
    assert len(pack.vae.loss_indexes) == 12 + 16 + 1
    assert set(pack.tasks.tolist()) == {2}
    assert len(pack.text.labels) == 0
    assert dataset.markers.unconditional == 2


def test_understanding_group_predicts_the_caption_from_features_a_latent_or_nothing(tmp_path):
    row = {"id": "a", "caption": "red disc", "text_embedding": np.ones((2, 4))}
    write_rows(tmp_path / "text/part.parquet", "text_only", [row])
    cases = [
        (write_clips(tmp_path / "i2v", [(2, 1, 2, 4)], "i2v"), [4] * 7),
        (write_clips(tmp_path / "t2v", [(2, 1, 2, 4)]), [3] * 4),
        (tmp_path / "text", []),
    ]
    for path, visual_modalities in cases:
        (pack,) = parquet_dataset({"captions": {"datasets": path, "kind": "understanding"}})
        assert pack.modalities.tolist() == visual_modalities + [0] * 4
        assert pack.text.labels.tolist() == [*RED_DISC_TOKENS, END]
        assert len(pack.vae.loss_indexes) == 0

    # Text-only rows cannot serve a generation group.
    with pytest.raises(RequestError, match="text_only rows, without a vae_latent"):
        parquet_dataset({"clips": {"datasets": tmp_path / "text"}})


def test_parquet_dataset_resumes_in_workers_after_being_moved(tmp_path):
    def loader(path):
        dataset = parquet_dataset({"clips": {"datasets": path}}, max_tokens=30, look_ahead=2, dropout={"text": 0.5})
        return loader_of(dataset, 2)

    first = loader(write_clips(tmp_path / "old", [(2, 1 + at % 4, 4, 2) for at in range(20)]))
    packs = iter(first)
    seen = list(islice(packs, 3))
    state = first.state_dict()
    rest = list(packs)
    resumed = loader((tmp_path / "old").rename(tmp_path / "new"))
    resumed.load_state_dict(state)
    assert contents(list(resumed)) == contents(rest) != []
    assert sorted(map(int, ids_in(seen + rest))) == list(range(20))


def test_mixing_raw_and_normalised_latents_is_rejected(tmp_path):
    paths = [write_clips(tmp_path / str(on), [(2, 1, 2, 2)], latents_normalized=on) for on in (True, False)]
    with pytest.raises(RequestError, match=r"True are normalised, and those of .*False are not"):
        parquet_dataset({"clips": {"datasets": paths}})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": None, "tokens": TOKENS}, "need a tokenizer"),
        ({"tokenizer": None, "tokens": {}}, "tokens.text_begin is .* no tokenizer is named"),
        ({"tokens": {}}, "the tokenizer has no such token"),
        ({"tokenizer": str(TOKENIZER / "absent")}, "Cannot load the tokenizer"),
    ],
)
def test_missing_tokenizer_or_special_token_is_rejected(tmp_path, options, message):
    with pytest.raises(RequestError, match=message):
        parquet_dataset({"clips": {"datasets": write_clips(tmp_path, [(2, 1, 2, 2)])}}, **options)
