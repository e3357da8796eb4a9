"""Tests the planning of packs from sample lengths: fill rate, mixing, required sources and load balancing."""

import json
import random
import subprocess
import sys
from collections import Counter
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastvideo_core.errors import RequestError
from fastvideo_core.packing.packer import BalancedSteps, Mixer, Packer, WeightedSource, plan_packs
from fastvideo_core.packing.settings import PackLimits, TokenCount

SOURCE_LENGTHS = st.lists(st.lists(st.integers(1, 20), min_size=1, max_size=12), min_size=1, max_size=3)


def length_mix(count):
    """Return the token counts of a mix of 30% stills, 35% small clips and 35% clips at 480p."""
    draws = random.Random(0)
    stills = [draws.choice([1024, 1560, 3600, 4096]) for _ in range(count * 30 // 100)]
    small = [draws.randint(5, 21) * 448 for _ in range(count * 35 // 100)]
    large = [draws.randint(5, 21) * draws.choice([1560, 1560, 1600]) for _ in range(count * 35 // 100)]
    return stills + small + large


def references_in(packs):
    return [reference for pack in packs for reference in pack.references]


def idle_fraction(steps):
    """Return the share of time that ranks wait for the slowest, if a pack's cost is that of its attention."""
    costs = [[sum(length**2 for length in pack.lengths) for pack in step] for step in steps]
    return 1 - sum(map(sum, costs)) / sum(len(step) * max(step) for step in costs)


def packer_of(lengths, required=(), refused=None, epochs=None, reader=0, readers=1, **budget):
    """Return a packer over one list of lengths per source. It appends the samples that it refuses to `refused`."""
    streams = [WeightedSource(f"source {at}", len(each)) for at, each in enumerate(lengths)]
    mixer = Mixer(streams, 0, epochs=epochs, reader=reader, readers=readers)
    refused = [] if refused is None else refused
    return Packer(
        mixer,
        PackLimits(**budget),
        lambda reference: TokenCount(lengths[reference.source][reference.position]),
        lambda reference, _: refused.append(reference),
        required,
    )


@pytest.mark.slow
@pytest.mark.parametrize("epochs", [1, None])
@pytest.mark.parametrize("cap", [36_864, 65_536])
def test_realistic_length_mix_fills_the_packs_and_an_epoch_has_each_sample_once(cap, epochs):
    lengths = length_mix(30_000)
    packs = list(islice(plan_packs([lengths], cap, seed=0, epochs=epochs), 10_000))
    totals = [sum(lengths[reference.position] for reference in pack.references) for pack in packs]
    assert max(totals) <= cap
    print(f"cap {cap}, epochs {epochs}: fill {sum(totals) / (cap * len(packs)):.2%}")
    assert sum(totals) / (cap * len(packs)) >= 0.985
    assert sorted(reference.position for reference in references_in(packs)[:30_000]) == list(range(30_000))


@given(lengths=SOURCE_LENGTHS, cap=st.integers(20, 60), look_ahead=st.integers(1, 8), epochs=st.integers(1, 3))
def test_finite_stream_yields_complete_epochs_in_order(lengths, cap, look_ahead, epochs):
    packs = list(packer_of(lengths, epochs=epochs, max_tokens=cap, look_ahead=look_ahead))
    for pack in packs:
        assert list(pack.lengths) == [lengths[source][position] for source, position, _ in pack.references]
        assert 0 < sum(pack.lengths) <= cap
    for source, size in enumerate(map(len, lengths)):
        seen = [(epoch, position) for at, position, epoch in references_in(packs) if at == source]
        assert sorted(seen) == [(epoch, position) for epoch in range(epochs) for position in range(size)]
        assert [epoch for epoch, _ in seen] == [at // size for at in range(size * epochs)]


def test_sample_as_long_as_the_token_limit_is_not_starved_by_short_samples():
    seen = references_in(islice(plan_packs([[100], [3] * 5000], 100, seed=0, weights=[1, 99]), 200))
    assert sum(source == 0 for source, _, _ in seen) == pytest.approx(len(seen) / 100, abs=1.5)


def test_weights_are_shares_of_samples_and_default_to_the_source_sizes():
    lengths = [[90] * 30, [2] * 10, [15] * 60]
    for weights, shares in (([5, 4, 1], [0.5, 0.4, 0.1]), (None, [0.3, 0.1, 0.6])):
        seen = references_in(islice(plan_packs(lengths, 100, seed=0, weights=weights), 3000))
        counts = Counter(source for source, _, _ in seen)
        assert [counts[source] / len(seen) for source in range(3)] == pytest.approx(shares, abs=0.01)


def test_seed_and_epoch_each_change_the_order():
    def passes(seed):
        return [[each.position for each in pack.references] for pack in plan_packs([[1] * 30], 30, seed, epochs=2)]

    assert passes(0) == passes(0)
    assert len({tuple(order) for seed in (0, 1) for order in passes(seed)}) == 4


def test_pack_closes_once_it_reaches_target_tokens():
    assert {pack.tokens for pack in islice(packer_of([[10] * 9], max_tokens=100, target_tokens=35), 9)} == {40}


@given(sizes=st.lists(st.integers(1, 9), min_size=1, max_size=3), readers=st.integers(1, 12))
def test_readers_partition_each_epoch_even_when_they_outnumber_the_samples(sizes, readers):
    streams = [WeightedSource("s", size) for size in sizes]
    mixers = [Mixer(streams, 0, epochs=2, reader=reader, readers=readers) for reader in range(readers)]
    expected = [(at, position, epoch) for at, size in enumerate(sizes) for position in range(size) for epoch in (0, 1)]
    assert sorted(reference for mixer in mixers for reference in iter(mixer.draw, None)) == expected


@given(lengths=SOURCE_LENGTHS, look_ahead=st.integers(1, 8), data=st.data())
def test_every_pack_has_the_required_sources_and_no_sample_is_lost(lengths, look_ahead, data):
    required = data.draw(st.lists(st.sets(st.integers(0, len(lengths) - 1), min_size=1), min_size=1, max_size=2))
    packs = list(packer_of(lengths, required, epochs=1, max_tokens=60, look_ahead=look_ahead))
    for pack in packs:
        assert pack.tokens <= 60
        assert all(sources & {reference.source for reference in pack.references} for sources in required)
    seen = references_in(packs)
    assert len(seen) == len(set(seen))
    assert sum(reference.epoch == 0 for reference in seen) == sum(map(len, lengths))


def test_long_sample_waits_for_a_required_sample_short_enough_to_fit_beside_it():
    refused = []
    lengths = [[5] + [30] * 4, [90] + [20] * 40]
    packs = list(packer_of(lengths, [{0}], refused, epochs=1, max_tokens=100, look_ahead=4))
    assert refused == []
    assert [sorted(pack.lengths)[-2:] for pack in packs if 90 in pack.lengths] == [[5, 90]]


def test_required_samples_too_long_to_share_a_pack_are_paired_across_epochs():
    refused = []
    packs = list(islice(packer_of([[80, 10, 10], [80, 10]], [{0}, {1}], refused, max_tokens=100), 200))
    assert refused == []
    assert all({source for source, _, _ in pack.references} == {0, 1} and pack.tokens <= 100 for pack in packs)


def test_sample_that_never_fits_beside_a_required_source_is_refused_alone():
    refused = []
    packs = list(islice(packer_of([[30] * 5, [90] + [10] * 999], [{0}], refused, max_tokens=100), 1000))
    assert {reference[:2] for reference in refused} == {(1, 0)}
    assert len({reference.position for reference in references_in(packs) if reference.source == 1}) == 999


@pytest.mark.parametrize(
    ("lengths", "required"), [([[200], [10]], [{0}]), ([[60], [60]], [{0}, {1}]), ([[200]], [])], ids=str
)
def test_packer_raises_instead_of_looping_when_nothing_fits(lengths, required):
    with pytest.raises(RequestError, match=r"Nothing in source \d fits a pack"):
        list(packer_of(lengths, required, max_tokens=100, look_ahead=4))


def test_source_with_mostly_oversized_samples_still_yields_those_that_fit():
    packs = list(packer_of([[200] * 2940 + [10] * 60], epochs=1, max_tokens=100))
    assert [pack.tokens for pack in packs] == [100] * 6


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([[5], [5, 101]], "Sample 1 of source 1 has 101 tokens, over the limit of 100"),
        ([[5, 0]], "Sample 1 of source 0 has no tokens"),
    ],
)
def test_sample_that_fits_no_pack_is_rejected_when_it_is_drawn(lengths, message):
    with pytest.raises(RequestError, match=message):
        next(plan_packs(lengths, 100, seed=0))


@given(
    lengths=SOURCE_LENGTHS, per_step=st.integers(1, 3), stop=st.integers(0, 9), required=st.sampled_from([[], [{0}]])
)
def test_balanced_steps_resume_from_json_state(lengths, per_step, stop, required):
    def start():
        packer = packer_of(lengths, required, max_tokens=40, look_ahead=5)
        return packer, BalancedSteps(packer, per_step, seed=0, pool_steps=4)

    first = start()
    second = start()
    list(islice(first[1], stop))
    for saved, restored in zip(first, second, strict=True):
        restored.load_state_dict(json.loads(json.dumps(saved.state_dict())))
    assert list(islice(second[1], 10)) == list(islice(first[1], 10))


def test_state_records_how_long_a_sample_has_been_waiting():
    first, second = (packer_of([[30] * 5, [90] + [10] * 20], [{0}], max_tokens=100) for _ in range(2))
    list(islice(first, 150))
    second.load_state_dict(first.state_dict())
    assert list(islice(second, 150)) == list(islice(first, 150))


def test_balanced_steps_reduce_idle_time_across_eight_ranks():
    packs = list(islice(plan_packs([length_mix(30_000)], 65_536, seed=0), 1024))
    assert idle_fraction(packs[at : at + 8] for at in range(0, 1024, 8)) > 0.2
    assert idle_fraction(BalancedSteps(packs, 8, seed=0, pool_steps=16)) < 0.05


@pytest.mark.parametrize("cap", [36_864, 65_536])
def test_larger_pool_reduces_idle_time_for_ranks_that_plan_the_length_mix_independently(cap):
    lengths = [length_mix(30_000)]
    ranks = [list(islice(packer_of(lengths, reader=rank, readers=8, max_tokens=cap), 512)) for rank in range(8)]
    waits = []
    for pool in (1, 16, 64, 256):
        ordered = ([pack for (pack,) in BalancedSteps(packs, 1, seed=0, pool_steps=pool)] for packs in ranks)
        waits.append(idle_fraction(zip(*ordered, strict=True)))
        print(f"cap {cap}, pool {pool}: wait {waits[-1]:.1%}")
    assert waits[0] > 0.3 > 0.16 > waits[1] > 0.1 > waits[2] > 0.05 > waits[3]


@given(count=st.integers(1, 60), per_step=st.integers(1, 4), pool_steps=st.integers(1, 5))
def test_balanced_steps_use_every_pack_once_and_reorder_only_within_a_pool(count, per_step, pool_steps):
    packs = list(islice(plan_packs([range(1, 21)], 30, seed=0), count))
    steps = list(BalancedSteps(packs, per_step, seed=0, pool_steps=pool_steps))
    assert all(len(step) == per_step for step in steps[:-1])
    regrouped = [pack for step in steps for pack in step]
    pool = per_step * pool_steps
    assert len(regrouped) == count
    assert all(set(regrouped[at : at + pool]) == set(packs[at : at + pool]) for at in range(0, count, pool))


def test_planning_does_not_import_torch():
    code = (
        "import sys, fastvideo_core.packing.packer, fastvideo_core.packing.settings; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
