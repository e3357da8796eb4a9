"""Samples and configs that the packing tests share."""

import dataclasses
import random

import torch

from fastvideo_core import PackedDataset, Sample, Text, TextTemplate, VaeVideo, VitVideo

# Token ids. BLANK replaces dropped text, and HOLE is the placeholder for a visual in a template.
BEGIN = 1
END = 2
OPEN = 3
CLOSE = 4
BLANK = 5
HOLE = 6
TOKENS = {
    "text_begin": BEGIN,
    "text_end": END,
    "vision_begin": OPEN,
    "vision_end": CLOSE,
    "unconditional": BLANK,
    "placeholders": [HOLE],
}
NO_DROPOUT = {"text": 0, "vit": 0, "vae": 0}


def config_of(groups, **options):
    """Return a packing config in which each group reads the source with the group's name."""
    groups = {name: {"datasets": [{"source": name}]} | group for name, group in groups.items()}
    return {"groups": groups, "tokens": TOKENS, "dropout": NO_DROPOUT} | options


def dataset_of(samples, kind="generation", **options):
    """Return a packed dataset with these samples as its only group."""
    return PackedDataset(config_of({"all": {"kind": kind}}, **options), {"all": samples})


def pack_of(*segments, task="t2v", **options):
    """Return the pack of a single sample that is made of these segments."""
    (pack,) = dataset_of([Sample("only", segments, task)], epochs=1, **options)
    return pack


def latent(frames=1, rows=1, columns=1):
    """Return a zero latent with the given number of tokens along each axis."""
    return torch.zeros(2, frames, 2 * rows, 2 * columns)


def texts(name, lengths, **options):
    """Return text samples with exactly these token counts, including their two markers."""
    return [Sample(f"{name}{at}", [Text([9] * (length - 2), **options)]) for at, length in enumerate(lengths)]


def mixed_samples(name, count):
    """Return samples that cover every kind of segment, with random tensors and droppable conditions."""
    draws = random.Random(name)
    generator = torch.Generator().manual_seed(count)

    def clip():
        return torch.randn(2, draws.randint(1, 3), 2 * draws.randint(1, 2), 4, generator=generator)

    def features(**options):
        return VitVideo(features=torch.randn(draws.randint(1, 5), 8, generator=generator), **options)

    def words():
        return [draws.randint(10, 19) for _ in range(draws.randint(1, 6))]

    plans = (
        lambda: [Text(words(), droppable=True), VaeVideo(latent=clip(), role="target")],
        lambda: [features(), Text(words(), loss=True)],
        lambda: [
            VaeVideo(latent=clip(), role="edit_source", droppable=True),
            features(droppable=True, joins_previous=True),
            VaeVideo(latent=clip(), role="target", frame_condition_idx=[0]),
            Text(words(), loss=True),
        ],
        lambda: [TextTemplate([7, HOLE, 11, 12, 8, 13, END], [features()], prompts=[(2, 4)], answers=[(5, 7)])],
    )
    return [Sample(f"{name}{at}", plans[at % len(plans)]()) for at in range(count)]


def contents(value):
    """Convert a pack to plain values that can be compared with ==."""
    if dataclasses.is_dataclass(value):
        return {name: contents(each) for name, each in vars(value).items()}
    if isinstance(value, tuple | list):
        return [contents(each) for each in value]
    return (value.dtype, value.tolist()) if isinstance(value, torch.Tensor) else value
