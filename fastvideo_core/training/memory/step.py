"""Memory plans, and the memory that one forward or backward pass takes under a plan. Methods sum these per step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fastvideo_core.models.geometry import BlockActivations, TransformerSize
from fastvideo_core.models.model import Model
from fastvideo_core.models.offloading.sizes import MatrixSize, matrix_size, spread_evenly
from fastvideo_core.summary import format_count
from fastvideo_core.training.common_settings import Checkpointing, CommonSettings, LayoutSettings

PINNED_PIECE_BYTES = 32 << 20  # a block's input waits in host memory in pieces of this size


@dataclass(frozen=True)
class MemoryPlan:
    """The ways in which a run trades speed for memory. None of them changes the result, beyond rounding."""

    checkpointing: Checkpointing | None = None
    kept_blocks: int = 0  # this many blocks at the end are not recomputed
    cpu_offload: bool = False
    inputs_on_host: bool = False  # the inputs of recomputed blocks wait in host memory
    whole_gradients: bool = False  # sharded ranks add up a step's passes by themselves, and exchange only the sum
    streamed_blocks: int = 0  # this many blocks keep their frozen matrices in mapped files, and fetch them for use
    streams_other_expert: bool = False  # all blocks of the expert that is not trained are streamed

    @classmethod
    def from_flags(cls, settings: LayoutSettings) -> "MemoryPlan":
        return cls(settings.checkpointing, cpu_offload=bool(settings.cpu_offload))

    def recomputed(self, layers: int) -> range:
        """Return the indices of the blocks that are recomputed in the backward pass."""
        last = layers - self.kept_blocks if self.checkpointing else 0
        return range(0, last, 2 if self.checkpointing == "block_skip" else 1)

    def streamed(self, layers: int) -> list[int]:
        """Return the indices of the streamed blocks."""
        return spread_evenly(min(self.streamed_blocks, layers), layers)

    def for_other_expert(self, layers: int) -> "MemoryPlan":
        return replace(self, streamed_blocks=layers if self.streams_other_expert else 0)

    def __str__(self) -> str:
        blocks = f"all blocks but {self.kept_blocks}" if self.kept_blocks else "every block"
        recomputation = {
            None: "no recomputation",
            "attention": f"recomputing {blocks}, except for self-attention",
            "ops": f"recomputing {blocks}, except for matrix products",
            "block_skip": "recomputing every second block",
            "full": f"recomputing {blocks}",
        }
        parts = [recomputation[self.checkpointing]]
        if self.cpu_offload:
            parts.append("weights and optimiser in host memory")
        if self.streamed_blocks:
            parts.append(f"{format_count(self.streamed_blocks, 'frozen block')} streamed from mapped files")
        if self.streams_other_expert:
            parts.append("the other expert streamed")
        if self.inputs_on_host:
            parts.append("the blocks' inputs in host memory")
        if self.whole_gradients:
            parts.append("one exchange of gradients a step")
        return "; ".join(parts)


OTHER_EXPERT = "other expert"  # in `Workload.stored_bytes`: the expert that is loaded only for samples


@dataclass(frozen=True)
class Workload:
    """The largest forward pass of a run, and the ranks that there are for it."""

    tokens: int
    longest: int  # the tokens of one sample
    latent_frames: int  # of that sample
    videos: int = 1
    has_clean_tokens: bool = False  # such as a first frame's. `tokens` and `longest` count any that are appended
    ranks: int = 1
    bf16: bool = True
    validation_tokens: int = 0  # of the largest video that is generated during training
    encodes_text: bool = False  # whether the text encoder is loaded first
    extra_lora_bytes: int = 0  # of the files of --validation-lora
    starts: Mapping[str, Model] = field(default_factory=dict)  # each network's starting model. Default: the run's
    stored_bytes: Mapping[str, float | None] = field(default_factory=dict)  # of a weight in each network's files

    @property
    def value_bytes(self) -> int:
        """The size of one number in the precision of computation."""
        return 2 if self.bf16 else 4

    def matrix_size(self, settings: CommonSettings, network: str) -> MatrixSize:
        """The bytes of one weight in a network's blocks, if they are frozen."""
        return matrix_size(self.stored_bytes.get(network), settings.base_precision, self.value_bytes)


class StepMemory(NamedTuple):
    """The bytes that a step holds at its peak, besides weights and optimisers."""

    gradients: int  # before sharding
    activations: int
    on_host: int = 0


@dataclass(frozen=True)
class StepCounter:
    """Counts the bytes of one network's pass on one rank. The exported network has the name ""."""

    settings: CommonSettings
    model: Model
    work: Workload
    plan: MemoryPlan
    sizes: Mapping[str, TransformerSize]  # of each network
    trained_bytes: Mapping[str, int]  # the trainable weights of each trained network
    share: float  # the fraction of the weights that each GPU holds

    @property
    def is_sharded(self) -> bool:
        return self.work.ranks > 1 or self.plan.cpu_offload

    def training_bytes(self, network: str) -> tuple[int, int]:
        """Count the activations of a forward and backward pass: on the GPU, and on the host."""
        kept, working, on_host = self._activations(network, self.work.tokens)
        # In a step's only pass, the gradients grow as the activations are freed. Inputs from the host keep coming.
        if self.settings.gradient_accumulation_steps == 1 and not on_host:
            gradients = int(self.share * self.trained_bytes[network])
            kept = max(kept - gradients, self._last_block_bytes(network))
        return kept + working, on_host

    def cached_training_bytes(self, network: str) -> tuple[int, int]:
        """Count the activations for the last block of a causal video. Each layer copies its cached keys and values."""
        tokens = self.work.tokens
        block_tokens = tokens * self.settings.block_frames // self.work.latent_frames
        kept, working, on_host = self._activations(network, block_tokens)
        cache = self.cache_bytes(network)
        layers = self.sizes[network].layers
        copies = layers - len(self.plan.recomputed(layers)) + 2
        return cache * (tokens - block_tokens) // tokens + cache * copies // layers + kept + working, on_host

    def sampling_bytes(self, network: str) -> int:
        """Count a forward pass without gradients."""
        return self.sizes[network].sampling_bytes(self.work.tokens / self.settings.sp_size, self.work.value_bytes)

    def cache_bytes(self, network: str) -> int:
        """Count the keys and values of whole videos."""
        size = self.sizes[network]
        return int(2 * size.layers * (self.work.tokens / self.settings.sp_size) * size.width * self.work.value_bytes)

    def _last_block_bytes(self, network: str) -> int:
        """Count what the end of a backward pass holds beside all gradients, as far as `working` leaves it out."""
        size = self.sizes[network]
        if len(self.plan.recomputed(size.layers)) == size.layers:
            return 0
        later_gradients = 0 if self.settings.lora_training else int(4 * self.share * size.outside_blocks)
        _, full_block, _ = self._block_bytes(network, self.work.tokens)
        return max(0, full_block - later_gradients)

    @property
    def _autocast_copies_weights(self) -> bool:
        """Whether each layer keeps a bf16 copy of its float32 weights for the backward pass."""
        return self.work.bf16 and not self.is_sharded and not self.settings.lora_training

    def _block_bytes(self, network: str, tokens: int) -> tuple[BlockActivations, int, int]:
        """Return a block's activations, all that it keeps if it is not recomputed, and a pass's temporary bytes."""
        size = self.sizes[network]
        is_lora = self.settings.lora_training
        context = self.work.videos * (self.model.geometry.text_length + self.model.geometry.image_tokens)
        rank_tokens = math.ceil(tokens / self.settings.sp_size)
        block = size.block_activations(rank_tokens, context, self.work.value_bytes, is_lora=is_lora)
        in_each_block = once = 0
        if self.work.has_clean_tokens:
            in_each_block, once = size.token_modulation_bytes(rank_tokens, self.work.value_bytes)
        full_block = block.whole + in_each_block
        is_widened = is_lora and self.work.matrix_size(self.settings, network).is_quantised
        if is_widened or self._autocast_copies_weights:
            full_block += self.work.value_bytes * size.block  # copies of the weights
        return block, full_block, block.working + once

    def _activations(self, network: str, tokens: int) -> tuple[int, int, int]:
        """Return the bytes kept for the backward pass, one block's further working bytes, and the bytes on the host."""
        size = self.sizes[network]
        block, full_block, working = self._block_bytes(network, tokens)
        kept_outputs = {"attention": block.hidden, "ops": block.products}
        kept_per_block = block.hidden + kept_outputs.get(self.plan.checkpointing or "", 0)
        recomputed = len(self.plan.recomputed(size.layers))
        # Two inputs stay on the GPU: one is in use, and one is being copied.
        on_host = max(0, recomputed - 2) * block.hidden if self.plan.inputs_on_host else 0
        kept = recomputed * kept_per_block - on_host + (size.layers - recomputed) * full_block
        if self._autocast_copies_weights:
            kept += self.work.value_bytes * size.outside_blocks
        if recomputed == size.layers:  # otherwise recomputation reuses the memory that a kept block has freed
            working += full_block + block.hidden - kept_per_block
        if on_host:  # the last piece of each input is rounded up, and the newest inputs have their copies too
            on_host = recomputed * (block.hidden + min(block.hidden, PINNED_PIECE_BYTES // 2))
        return kept, working, on_host
