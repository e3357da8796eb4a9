"""Tests the token layout of small packs against expected values that are written out in full."""

import math
import statistics
from itertools import islice

import numpy as np
import pytest
import torch

from fastvideo_core import Lazy, Sample, Text, TextTemplate, VaeVideo, VitVideo
from fastvideo_core.errors import RequestError
from tests.core.packing.examples import BEGIN, BLANK, CLOSE, END, HOLE, OPEN, dataset_of, latent, pack_of

CLEAN_TIMESTEP = -math.inf
ALWAYS_DROP = {"text": 1, "vit": 1, "vae": 1}


def target(*grid, **options):
    """Return a latent segment to be denoised, with `grid` tokens along (frames, rows, columns)."""
    return VaeVideo(latent=latent(*grid), role="target", **options)


def features(rows=1, **options):
    """Return a ViT segment of `rows` precomputed features."""
    return VitVideo(features=torch.zeros(rows, 3), **options)


def splits_of(pack):
    """Return the (length, attention mode) of each split in the pack."""
    return list(zip(pack.splits.lengths, pack.splits.modes, strict=True))


def test_edit_sample_has_the_expected_token_layout():
    source = VaeVideo(latent=latent(1, 1, 2), role="edit_source")
    pack = pack_of(Text([10, 11]), features(2), source, target(2), Text([12], loss=True), task="edit")

    # The five segments have 4, 4, 4, 4 and 3 tokens, including a marker at each end.
    assert splits_of(pack) == [(4, "causal"), (4, "full"), (4, "full"), (4, "noise"), (3, "causal")]
    assert pack.positions.tolist() == [0, 1, 2, 3, 4, 4, 4, 4, 5, 5, 5, 5, 6, 6, 6, 6, 6, 7, 8]
    assert pack.modalities.tolist() == [0, 0, 0, 0, 4, 4, 4, 4, 2, 2, 2, 2, 1, 1, 1, 1, 0, 0, 0]
    assert pack.tasks.tolist() == [2] * 19
    assert pack.text.indexes.tolist() == [0, 1, 2, 3, 4, 7, 8, 11, 12, 15, 16, 17, 18]
    assert pack.text.ids.tolist() == [BEGIN, 10, 11, END, *[OPEN, CLOSE] * 3, BEGIN, 12, END]
    assert pack.vit.indexes.tolist() == [5, 6]
    assert pack.vae.indexes.tolist() == [9, 10, 13, 14]
    assert pack.vit.grids.tolist() == [[1, 1, 2]]
    assert pack.vae.grids.tolist() == [[1, 1, 2], [2, 1, 1]]
    assert pack.vit.forms == ("features",)
    assert pack.vae.forms == ("latent", "latent")
    assert pack.vae.loss_indexes.tolist() == [13, 14]
    assert pack.vae.timesteps[:2].tolist() == [CLEAN_TIMESTEP, CLEAN_TIMESTEP]
    assert pack.text.loss_indexes.tolist() == [16, 17]
    assert pack.text.labels.tolist() == [12, END]
    assert pack.sample_ids == ("only",)
    assert pack.sample_kinds == ("generation",)
    assert pack.target_counts == (1,)


def test_positions_restart_and_indexes_continue_in_the_next_sample():
    samples = [Sample(task, [Text([10], loss=True), target()], task) for task in ("t2v", "identity_reference")]
    (pack,) = dataset_of(samples, epochs=1, max_tokens=48)
    assert pack.positions.tolist() == [0, 1, 2, 3, 3, 3] * 2
    assert pack.text.loss_indexes.tolist() == [0, 1, 6, 7]
    assert pack.vae.loss_indexes.tolist() == [4, 10]
    assert pack.tasks.tolist() == [int(id != "t2v") for id in pack.sample_ids for _ in range(6)]
    assert pack.fill == 0.25


@pytest.mark.parametrize("task", ["reference_edit", "maze"])
def test_reference_edit_and_maze_tasks_share_a_task_tag(task):
    assert pack_of(Text([]), task=task).tasks.tolist() == [3, 3]


def test_latent_without_a_role_is_tagged_as_a_reference_image():
    assert pack_of(VaeVideo(latent=latent()), target()).modalities.tolist() == [3, 3, 3, 1, 1, 1]


@pytest.mark.parametrize(
    ("begin", "end", "ids"),
    [
        (True, True, [BEGIN, 7, 8, END]),
        (False, True, [7, 8, END]),
        (True, False, [BEGIN, 7, 8]),
        (False, False, [7, 8]),
    ],
)
def test_text_labels_are_the_next_tokens_with_or_without_markers(begin, end, ids):
    text = pack_of(Text([]), Text(np.array([7, 8]), loss=True, begin_marker=begin, end_marker=end)).text
    span = len(ids) - 1
    assert text.ids[2:].tolist() == ids
    assert text.labels.tolist() == ids[1:]
    assert text.loss_indexes.tolist() == list(range(2, 2 + span))
    assert text.loss_weights.tolist() == pytest.approx([span**-0.5] * span)


def test_closing_label_adds_a_loss_with_weight_one():
    text = pack_of(Text([7, 8, 9], loss=True, closing_label=OPEN), target(closing_label=END)).text
    assert text.loss_indexes.tolist() == [0, 1, 2, 3, 4, 7]
    assert text.labels.tolist() == [7, 8, 9, END, OPEN, END]
    assert text.loss_weights.tolist() == [0.5, 0.5, 0.5, 0.5, 1, 1]


def test_81_frame_480p_clip_fits_the_default_token_limit():
    pack = pack_of(VaeVideo(pixels=torch.zeros((), dtype=torch.uint8).expand(1, 81, 480, 832), role="target"))
    assert pack.vae.grids.tolist() == [[21, 30, 52]]
    assert pack.tokens == 32_760 + 2
    assert pack.max_tokens == 36_864


@pytest.mark.parametrize(
    ("kind", "shape", "grid", "kept"),
    [
        (VaeVideo, (1, 32, 48), [1, 2, 3], (1, 32, 48)),
        (VaeVideo, (12, 47, 17), [3, 2, 1], (9, 32, 16)),
        (VitVideo, (4, 56, 84), [2, 2, 3], (4, 56, 84)),
        (VitVideo, (5, 30, 60), [2, 1, 2], (4, 28, 56)),
    ],
)
def test_pixels_are_cropped_to_a_whole_token_grid(kind, shape, grid, kept):
    pixels = torch.arange(3 * math.prod(shape)).view(3, *shape)
    pack = pack_of(kind(pixels=pixels))
    visual = pack.vae if kind is VaeVideo else pack.vit
    assert visual.grids.tolist() == [grid]
    assert visual.forms == ("pixels",)
    assert pack.tokens == math.prod(grid) + 2
    assert torch.equal(visual.tensors[0], pixels[:, : kept[0], : kept[1], : kept[2]])


def test_still_image_is_repeated_to_fill_a_vit_temporal_patch():
    still = torch.arange(3 * 28 * 28).view(3, 1, 28, 28)
    vit = pack_of(VitVideo(pixels=still)).vit
    assert vit.grids.tolist() == [[1, 1, 1]]
    assert torch.equal(vit.tensors[0], torch.cat([still, still], 1))


def test_custom_geometry_determines_the_token_grids():
    geometry = {"vae_stride": [4, 16, 16], "latent_patch": [2, 1, 1], "vit_patch": [1, 16, 16], "vit_merge": 1}
    clip = torch.zeros(3, 13, 32, 48)
    visuals = VaeVideo(pixels=clip), VaeVideo(latent=torch.zeros(1, 4, 2, 3)), VitVideo(pixels=clip)
    pack = pack_of(*visuals, features(6, grid=(1, 2, 3)), geometry=geometry)
    assert pack.vae.grids.tolist() == [[2, 2, 3]] * 2
    assert pack.vit.grids.tolist() == [[13, 2, 3], [1, 2, 3]]


def test_joined_targets_share_a_split_and_timestep_and_advance_by_frame_delta():
    frames = target(frame_delta=5), target(frame_delta=0, joins_previous=True), target(joins_previous=True)
    pack = pack_of(*frames, target(), Text([]))
    assert splits_of(pack) == [(9, "full"), (3, "noise"), (2, "causal")]
    assert pack.positions.tolist() == [0] * 3 + [5] * 9 + [5, 6]
    first, second, third, apart = pack.vae.timesteps.tolist()
    assert first == second == third != apart
    assert pack.target_counts == (4,)


def test_timesteps_are_standard_normal_and_differ_between_epochs():
    packs = islice(dataset_of([Sample("a", [target()])], max_tokens=300), 20)
    drawn = torch.cat([pack.vae.timesteps for pack in packs]).tolist()
    assert len(set(drawn)) > 1990
    assert (statistics.mean(drawn), statistics.stdev(drawn)) == pytest.approx((0, 1), abs=0.07)
    assert sum(abs(each) < 1 for each in drawn) / 2000 == pytest.approx(0.683, abs=0.035)


def test_conditioning_frames_are_not_noised_and_have_no_loss():
    vae = pack_of(target(4, 1, 2, frame_condition_idx=[0, -1, 3])).vae
    assert (vae.timesteps == CLEAN_TIMESTEP).tolist() == [True, True, False, False, False, False, True, True]
    assert vae.loss_indexes.tolist() == [3, 4, 5, 6]


def test_latent_position_ids_are_direct_or_stretched_over_max_grid():
    direct = pack_of(target(2, 1, 3), geometry={"max_grid": [4, 5, 10]}).vae
    assert direct.positions.tolist() == [[0, 0, 0], [0, 0, 1], [0, 0, 2], [1, 0, 0], [1, 0, 1], [1, 0, 2]]
    assert direct.position_ids.tolist() == [0, 1, 2, 50, 51, 52]
    stretched = pack_of(target(2, 1, 3), geometry={"max_grid": [4, 5, 10], "latent_positions": "stretched"}).vae
    assert stretched.position_ids.tolist() == [0, 3, 6, 100, 103, 106]


@pytest.mark.parametrize("mode", ["direct", "stretched"])
def test_latent_positions_do_not_collide_at_720p(mode):
    vae = pack_of(target(3, 45, 80), geometry={"latent_positions": mode}).vae
    assert len(vae.position_ids.unique()) == 3 * 45 * 80


@pytest.mark.parametrize(
    ("mode", "ids"), [(0, []), ("markers", [BEGIN, END]), (1, [BEGIN, END]), (2, [BEGIN, BLANK, BLANK, END])]
)
def test_text_dropout_mode_removes_empties_or_replaces_the_text(mode, ids):
    pack = pack_of(Text([7, 8], droppable=True), Text([9]), dropout=ALWAYS_DROP | {"text_mode": mode})
    assert pack.text.ids.tolist() == [*ids, BEGIN, 9, END]
    assert pack.positions.tolist() == list(range(len(ids) + 3))


def test_dropped_vit_segment_still_advances_the_position():
    assert pack_of(features(droppable=True), target(), dropout=ALWAYS_DROP).positions.tolist() == [1, 1, 1]


def test_dropped_latent_does_not_advance_the_position():
    assert pack_of(VaeVideo(latent=latent(), droppable=True), target(), dropout=ALWAYS_DROP).positions.tolist() == [
        0,
        0,
        0,
    ]


def test_dropping_the_first_segment_of_a_split_does_not_merge_the_rest_into_the_previous_split():
    pack = pack_of(Text([]), features(droppable=True), features(joins_previous=True), dropout=ALWAYS_DROP)
    assert splits_of(pack) == [(2, "causal"), (3, "full")]


def test_dropout_never_empties_a_sample():
    assert pack_of(Text([7], droppable=True), dropout=ALWAYS_DROP).text.ids.tolist() == [BEGIN, 7, END]


def test_conditions_are_dropped_independently_at_the_default_rates():
    reference = VaeVideo(latent=latent(), droppable=True)
    sample = Sample("a", [Text([], droppable=True), features(droppable=True), reference, target()])
    packs = islice(dataset_of([sample], max_tokens=2000, dropout={}), 10)
    kept = [set(each.tolist()) for pack in packs for each in pack.modalities.split(pack.sample_lengths)]

    # The rates for text, ViT features, the reference latent, text and features together, and the target.
    rates = [sum(not each & tags for each in kept) / len(kept) for tags in ({0}, {4}, {3}, {0, 4}, {1})]
    assert rates == pytest.approx([0.1, 0.4, 0.1, 0.04, 0], abs=0.03)


@pytest.mark.parametrize("span", [[HOLE], [OPEN, HOLE, CLOSE], [OPEN, HOLE, HOLE, CLOSE]])
def test_template_placeholders_are_filled_in_order_in_any_span_format(span):
    ids = [20, *span, 10, 11, *span, 21, 12, END]
    after = 1 + len(span)
    answer = (len(ids) - 2, len(ids))
    pack = pack_of(TextTemplate(ids, [features(2), target(2)], prompts=[(after, after + 2)], answers=[answer]))
    assert pack.text.ids.tolist() == [20, OPEN, CLOSE, 10, 11, OPEN, CLOSE, 21, 12, END]
    assert splits_of(pack) == [(1, "causal"), (4, "full"), (2, "causal"), (4, "noise"), (3, "causal")]
    assert pack.positions.tolist() == [0, 1, 1, 1, 1, 2, 3, 4, 4, 4, 4, 5, 6, 7]
    assert pack.modalities.tolist() == [-1, 4, 4, 4, 4, 0, 0, 1, 1, 1, 1, -1, 0, 0]
    assert pack.vit.indexes.tolist() == [2, 3]
    assert pack.vae.loss_indexes.tolist() == [8, 9]
    assert pack.text.loss_indexes.tolist() == [11, 12]
    assert pack.text.labels.tolist() == [12, END]
    assert pack.text.loss_weights.tolist() == pytest.approx([2**-0.5] * 2)


def test_dropout_removes_all_prompts_of_a_template_together_and_keeps_its_other_text():
    template = TextTemplate([20, 10, 21, 11, 22], prompts=[(1, 2), (3, 4)], droppable=True)
    packs = dataset_of([Sample("a", [template])], epochs=30, max_tokens=5, dropout={"text": 0.5})
    assert {tuple(pack.text.ids.tolist()) for pack in packs} == {(20, 10, 21, 11, 22), (20, 21, 22)}


def test_answer_at_the_start_of_a_sample_is_not_predicted_from_the_previous_sample():
    samples = [Sample("a", [TextTemplate([10, 11, 12], answers=[(0, 3)])])] * 2
    (pack,) = dataset_of(samples, epochs=1)
    assert pack.text.loss_indexes.tolist() == [0, 1, 3, 4]
    assert pack.text.labels.tolist() == [11, 12, 11, 12]


@pytest.mark.parametrize(
    ("segments", "message"),
    [
        (lambda: [target(3, frame_condition_idx=[3])], "Sample 0 of 'all': frame_condition_idx has 3, .* -3 to 2"),
        (lambda: [target(3, frame_condition_idx=[-4])], "frame_condition_idx has -4"),
        (lambda: [VaeVideo(latent=latent(), frame_condition_idx=[0])], "needs role='target'"),
        (lambda: [target(droppable=True)], "target is not a condition"),
        (lambda: [target(frame_delta=-1)], "frame_delta is -1"),
        (lambda: [target(1, 129, 1)], "larger than geometry.max_grid"),
        (lambda: [target(joins_previous=True)], "nothing comes before it"),
        (lambda: [target(closing_label=-100)], "closing_label is -100"),
        (lambda: [VaeVideo(latent=latent(), role="goal")], "no role 'goal'"),
        (lambda: [VaeVideo()], "either pixels or latent"),
        (lambda: [VaeVideo(latent=latent(), pixels=latent())], "exactly one"),
        (lambda: [VaeVideo(latent=torch.zeros(2, 1, 3, 2))], "does not divide into patches"),
        (lambda: [VaeVideo(pixels=torch.zeros(3, 32, 32))], r"must be \[C, T, H, W\]"),
        (lambda: [VaeVideo(pixels=torch.zeros(9, 32, 32, 3))], "less than one token"),
        (lambda: [VaeVideo(latent=np.zeros((2, 1, 2, 2)))], "of type ndarray"),
        (lambda: [VaeVideo(latent=Lazy((2, 2, 2, 2), latent))], "loaded a tensor of shape"),
        (lambda: [VitVideo(pixels=torch.zeros(3, 2, 42, 28))], "multiples of 28 x 28"),
        (lambda: [features(0)], "not empty"),
        (lambda: [features(5, grid=(1, 2, 2))], "product is the 5 features"),
        (lambda: [Text("a cat")], "flat list of integers"),
        (lambda: [Text(torch.ones(1, 2).long())], "flat list of integers"),
        (lambda: [Text([-100])], "-100, which is no token"),
        (lambda: [Text([7], loss=True, droppable=True)], "not a condition"),
        (lambda: [Text([7], end_marker=False, closing_label=1)], "needs end_marker"),
        (lambda: [Text([], begin_marker=False, end_marker=False)], "has no tokens"),
        (lambda: [features(), Text([7], loss=True, joins_previous=True)], "see its own labels"),
        (lambda: [TextTemplate([7, HOLE])], "1 runs of tokens.placeholders, .* 0 visuals"),
        (lambda: [TextTemplate([HOLE, HOLE], [features(3)])], "2 placeholders for a visual of 3"),
        (lambda: [TextTemplate([7, HOLE], [features()], answers=[(0, 2)])], "answer covers a visual"),
        (lambda: [TextTemplate([7, 8], prompts=[(0, 2)], answers=[(1, 2)])], "overlaps"),
        (lambda: [TextTemplate([7, 8], answers=[(1, 3)])], "not within"),
        (lambda: [TextTemplate([7], droppable=True)], "has none"),
        (lambda: [TextTemplate([HOLE], [Text([7])])], "VaeVideo or a VitVideo"),
        (lambda: [], "one or more"),
        (lambda: ["a cat"], "one or more"),
    ],
)
def test_invalid_sample_is_rejected_with_the_cause(segments, message):
    with pytest.raises(RequestError, match=message):
        pack_of(*segments())


def test_moving_or_pinning_a_pack_applies_to_every_tensor(monkeypatch):
    def tensors_in(value):
        if isinstance(value, torch.Tensor):
            return [value]
        parts = value if isinstance(value, tuple) else getattr(value, "__dict__", {}).values()
        return [tensor for part in parts for tensor in tensors_in(part)]

    pack = pack_of(Text([7], loss=True), features(), target())
    moved = pack.to("meta")
    assert [tensor.device.type for tensor in tensors_in(moved)] == ["meta"] * 18
    assert moved.splits == pack.splits
    assert moved.dense_masks()[0].device.type == "meta"

    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.to("meta"))  # the real one needs a GPU
    pinned = torch.utils.data._utils.pin_memory.pin_memory(pack)
    assert [tensor.device.type for tensor in tensors_in(pinned)] == ["meta"] * 18
