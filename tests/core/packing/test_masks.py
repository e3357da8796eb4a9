"""Checks the attention masks of random packs against a simple reference implementation of the masking rule."""

import math
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_mask, flex_attention

from fastvideo_core import Sample, Text, TextTemplate, VaeVideo, VitVideo
from tests.core.packing.examples import HOLE, dataset_of, latent, mixed_samples


class Token(NamedTuple):
    sample: int
    split: int
    mode: str


def can_attend(tokens, q, k):
    """Return whether query token `q` may attend to key token `k`."""
    query = tokens[q]
    key = tokens[k]
    same_split = query.sample == key.sample and query.split == key.split
    return (
        query.sample == key.sample
        and (k <= q or (same_split and query.mode != "causal"))
        and not (key.mode == "noise" and not same_split)
    )


def reference_mask(tokens):
    return torch.tensor([[can_attend(tokens, q, k) for k in range(len(tokens))] for q in range(len(tokens))])


@st.composite
def visuals(draw, joins, droppable):
    """Draw a visual segment, with the length and attention mode of its tokens."""
    count = draw(st.integers(1, 3))
    kind = draw(st.sampled_from(["vit", "reference", "edit_source", "target"]))
    options = {"joins_previous": joins, "droppable": droppable and kind != "target"}
    if kind == "vit":
        return VitVideo(features=torch.zeros(count, 1), **options), (count + 2, "full")
    delta = draw(st.none() | st.integers(0, 3))
    clean = draw(st.lists(st.integers(-count, count - 1), max_size=2)) if kind == "target" else []
    segment = VaeVideo(latent=latent(count), role=kind, frame_delta=delta, frame_condition_idx=clean, **options)
    return segment, (count + 2, "noise" if kind == "target" and delta is None else "full")


@st.composite
def sample_plans(draw, droppable=False):
    """Draw a sample's segments, with the expected length and attention mode of each split."""
    segments = []
    splits = []
    for _ in range(draw(st.integers(1, 3))):
        kind = draw(st.sampled_from(["joined", "answer", "template"]))
        if kind == "answer":
            segments.append(Text([9] * draw(st.integers(0, 3)), loss=True))
            splits.append((len(segments[-1].ids) + 2, "causal"))
        elif kind == "template":
            visual, run = draw(visuals(False, droppable))
            options = {"prompts": [(0, 1)], "answers": [(3, 5)], "droppable": droppable}
            segments.append(TextTemplate([9, 9, HOLE, 9, 9], [visual], **options))
            splits += [(2, "causal"), run, (2, "causal")]
        else:
            runs = []
            for at in range(draw(st.integers(1, 3))):
                if draw(st.booleans()):
                    segment, run = draw(visuals(at > 0, droppable))
                else:
                    count = draw(st.integers(1, 3))
                    begin = draw(st.booleans())
                    end = draw(st.booleans())
                    options = {"joins_previous": at > 0, "droppable": droppable}
                    segment = Text([9] * count, begin_marker=begin, end_marker=end, **options)
                    run = (count + begin + end, "causal")
                segments.append(segment)
                runs.append(run)
            mode = next((mode for _, mode in runs if mode != "causal"), "causal")
            splits.append((sum(length for length, _ in runs), mode))
    return segments, splits


@settings(max_examples=50)
@given(samples=st.lists(sample_plans(), min_size=1, max_size=3), padding=st.integers(0, 5))
def test_dense_and_flex_masks_match_the_reference_mask(samples, padding):
    count = sum(length for _, splits in samples for length, _ in splits)
    given = [Sample(str(at), segments) for at, (segments, _) in enumerate(samples)]
    (pack,) = dataset_of(given, epochs=1, max_tokens=count + padding)
    tokens = [
        Token(int(id), split, mode)
        for id in pack.sample_ids
        for split, (length, mode) in enumerate(samples[int(id)][1])
        for _ in range(length)
    ]
    assert torch.equal(torch.block_diag(*pack.dense_masks()), reference_mask(tokens))

    padded = pack.padded_splits
    cap = count + padding
    assert sum(padded.lengths) == sum(padded.sample_lengths) == cap
    assert padded.sample_lengths == pack.sample_lengths + ((padding,) if padding else ())
    flex = create_mask(pack.block_mask().mask_mod, 1, 1, cap, cap, "cpu")[0, 0]
    assert torch.equal(flex, reference_mask(tokens + [Token(-1, 0, "causal")] * padding))


@given(
    samples=st.lists(sample_plans(droppable=True), min_size=1, max_size=3),
    text_mode=st.integers(0, 2),
    rate=st.sampled_from([0, 0.5, 1]),
)
def test_pack_arrays_have_consistent_lengths_under_any_dropout(samples, text_mode, rate):
    given = [Sample(str(at), segments) for at, (segments, _) in enumerate(samples)]
    dropout = {"text": rate, "vit": rate, "vae": rate, "text_mode": text_mode}
    (pack,) = dataset_of(given, epochs=1, dropout=dropout)
    count = sum(pack.sample_lengths)
    text = pack.text
    vae = pack.vae
    vit = pack.vit
    assert {len(each) for each in (pack.sample_ids, pack.sample_kinds, pack.target_counts)} == {len(samples)}
    assert min(pack.sample_lengths + pack.splits.lengths) > 0
    assert len(pack.positions) == len(pack.tasks) == len(pack.modalities) == sum(pack.splits.lengths) == count
    assert [len(mask) for mask in pack.dense_masks()] == list(pack.sample_lengths)
    assert sorted(torch.cat([text.indexes, vae.indexes, vit.indexes]).tolist()) == list(range(count))
    assert len(text.ids) == len(text.indexes)
    assert len(text.labels) == len(text.loss_weights) == len(text.loss_indexes)
    assert len(vae.timesteps) == len(vae.positions) == len(vae.position_ids) == len(vae.indexes)
    for visual, tokens_in in ((vae, lambda tensor: math.prod(tensor.shape[1:]) // 4), (vit, len)):
        assert visual.grids.prod(1).tolist() == [tokens_in(tensor) for tensor in visual.tensors]
        assert visual.grids.prod(1).sum() == len(visual.indexes)
        assert len(visual.forms) == len(visual.tensors)
    assert set(pack.modalities[vae.loss_indexes].tolist()) <= {1}
    assert set(text.loss_indexes.tolist()) <= set(text.indexes.tolist())


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_attention_over_a_pack_equals_attention_over_each_sample_alone():
    pack = next(iter(dataset_of(mixed_samples("s", 40), max_tokens=400, target_tokens=350)))
    query, key, value = torch.randn(3, 1, 2, 400, 16, generator=torch.Generator().manual_seed(0))
    block_mask = pack.block_mask()
    packed = flex_attention(query, key, value, block_mask=block_mask)[:, :, : pack.tokens]
    parts = (each[:, :, : pack.tokens].split(pack.sample_lengths, 2) for each in (query, key, value))
    alone = [F.scaled_dot_product_attention(*each) for each in zip(*parts, pack.dense_masks(), strict=True)]
    torch.testing.assert_close(packed, torch.cat(alone, 2))
    assert not block_mask.to_dense()[0, 0, 0, 2:].any()
