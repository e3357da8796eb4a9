"""Tests packs end to end with a small transformer that takes all its inputs, masks and losses from them."""

from dataclasses import replace
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastvideo_core import PackedDataset, Sample, Text, VaeVideo, VitVideo
from tests.core.packing.examples import config_of, dataset_of, mixed_samples

WIDTH = 32
HEADS = 2


def patches(tensors):
    """Flatten two-channel latents into 2x2 patches of shape [tokens, 8]."""
    return torch.cat(
        [
            torch.empty(0, 8),
            *(F.pixel_unshuffle(each.transpose(0, 1), 2).permute(0, 2, 3, 1).flatten(0, 2) for each in tensors),
        ]
    )


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.positions, self.tags, self.grid = (nn.Embedding(64, WIDTH) for _ in range(4))
        self.latents = nn.Linear(9, WIDTH)
        self.features = nn.Linear(8, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, dropout=0, norm_first=True) for _ in range(2)
        )
        self.logits = nn.Linear(WIDTH, 20)
        self.velocity = nn.Linear(WIDTH, 8)

    def forward(self, pack, mask=None):
        """Return each token's output, the weighted text losses and the latent losses."""
        text = pack.text
        vae = pack.vae
        vit = pack.vit
        clean = patches(vae.tensors)
        sigma = vae.timesteps.sigmoid()[:, None]
        # Noise that follows from a token's timestep and place, so that it is the same in a pack and alone.
        phase = 1000 * sigma.double() * torch.arange(1, 9) * (1 + vae.position_ids[:, None] % 61)
        noise = 2**0.5 * phase.sin().float()
        hidden = torch.zeros(pack.tokens, WIDTH)
        hidden[text.indexes] = self.words(text.ids)
        noisy = torch.cat([torch.lerp(clean, noise, sigma), sigma], 1)
        hidden[vae.indexes] = self.latents(noisy) + self.grid(vae.positions + torch.tensor([0, 8, 16])).sum(1)
        hidden[vit.indexes] = self.features(torch.cat([torch.empty(0, 8), *vit.tensors]))
        hidden = hidden + self.positions(pack.positions) + self.tags(pack.modalities + 1) + self.tags(pack.tasks + 8)
        mask = torch.block_diag(*pack.dense_masks()) if mask is None else mask
        for block in self.blocks:
            hidden = block(hidden, ~mask)
        words = F.cross_entropy(self.logits(hidden[text.loss_indexes]), text.labels, reduction="none")
        wanted = clean[torch.isin(vae.indexes, vae.loss_indexes)]
        return hidden, words * text.loss_weights, (self.velocity(hidden[vae.loss_indexes]) - wanted).square().mean(1)


@pytest.fixture
def model():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return Transformer()


def outputs_and_gradients(model, packs):
    model.zero_grad()
    outputs = {}
    for pack in packs:
        hidden, words, latents = model(pack)
        (words.sum() + latents.sum()).backward()
        outputs |= zip(pack.sample_ids, hidden.detach().split(pack.sample_lengths), strict=True)
    return outputs, {name: parameter.grad.clone() for name, parameter in model.named_parameters()}


def test_packed_outputs_and_gradients_match_those_of_unpacked_samples(model):
    options = {"epochs": 1, "dropout": {"text": 0.5, "vit": 0.5, "vae": 0.5}}
    packed = list(dataset_of(mixed_samples("s", 12), **options))
    alone = list(dataset_of(mixed_samples("s", 12), target_tokens=1, **options))
    assert len(packed) == 1
    assert len(alone) == 12
    together = outputs_and_gradients(model, packed)
    apart = outputs_and_gradients(model, alone)
    torch.testing.assert_close(together, apart, atol=1e-4, rtol=1e-4)
    assert all(gradient.any() for gradient in together[1].values())


@torch.no_grad()
def test_changing_one_sample_does_not_affect_the_others_in_its_pack(model):
    def ids_with_changed_output(samples, mask=None):
        (before,) = dataset_of(original, epochs=1)
        (after,) = dataset_of(samples, epochs=1)
        differs = (model(before, mask)[0] != model(after, mask)[0]).split(before.sample_lengths)
        return {id for id, each in zip(before.sample_ids, differs, strict=True) if each.any()}

    original = mixed_samples("s", 8)
    caption, clip = original[4].segments
    other = [replace(caption, ids=[7] * len(caption.ids)), replace(clip, latent=-clip.latent)]
    samples = [*original[:4], Sample("s4", other), *original[5:]]
    assert ids_with_changed_output(samples) == {"s4"}
    tokens = next(iter(dataset_of(original, epochs=1))).tokens
    assert (
        len(ids_with_changed_output(samples, torch.ones(tokens, tokens, dtype=torch.bool))) == 8
    )  # without the mask, all change


@pytest.mark.slow
def test_transformer_learns_captioning_and_generation_from_mixed_packs(model):
    generator = torch.Generator().manual_seed(0)
    topic_features = torch.randn(4, 8, generator=generator)
    colours = torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1]])
    captioning_samples = []
    generation_samples = []
    for at in range(24):
        topic = at % 4
        size = 1 + at % 3
        caption = [10 + topic, 14 + topic]
        clip = colours[topic].view(2, 1, 1, 1).expand(2, size, 2, 4)
        captioning_samples.append(
            Sample(str(at), [VitVideo(features=topic_features[topic].expand(size, 8)), Text(caption, loss=True)])
        )
        generation_samples.append(Sample(str(at), [Text(caption), VaeVideo(latent=clip, role="target")]))
    config = config_of({"describe": {"kind": "understanding"}, "draw": {}}, max_tokens=96, require_both_kinds=True)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    history = []
    for pack in islice(PackedDataset(config, {"describe": captioning_samples, "draw": generation_samples}), 150):
        _, words, latents = model(pack)
        losses = torch.stack([words.sum() / pack.text.loss_weights.sum(), latents.mean()])
        optimizer.zero_grad()
        losses.sum().backward()
        optimizer.step()
        history.append(losses.detach())
    (first_text, first_latent) = history[0]
    (text, latent) = torch.stack(history[-10:]).mean(0)
    assert first_text > 2
    assert first_latent > 1
    # Blind to the features, the text loss cannot go below ln(4) / 3 = 0.46. The best constant latent scores 1.
    assert text < 0.05
    assert latent < 0.05
