"""How large a transformer is, as its family counts it from the configs without torch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

FILE_BYTES = 5 * 10**9  # weights pass through host memory a file at a time


@dataclass(frozen=True)
class BlockActivations:
    """The bytes that one block takes in a training pass."""

    hidden: int  # its input, and likewise self-attention's output
    whole: int  # what it keeps for the backward pass if nothing is recomputed
    products: int  # the results of its matrix products and of attention
    working: int  # what it needs besides while it runs


@dataclass(frozen=True)
class TransformerSize(ABC):
    """A transformer's shape and its counts of weights. Biases and norms are under a thousandth, and counted apart."""

    layers: int
    heads: int
    head_width: int
    block: int  # the weights in each
    outside_blocks: int
    block_vectors: int  # the most weights in a block's biases, norms and modulation
    block_tensors: int  # at the most
    lora_tensors: int  # in a block, at the most
    unused: int = field(default=0, kw_only=True)  # further weights, which only an export holds

    @property
    def width(self) -> int:
        return self.heads * self.head_width

    @property
    def total(self) -> int:
        return self.layers * self.block + self.outside_blocks

    @abstractmethod
    def lora_block(self, rank: int) -> int:
        """Count the weights that a LoRA adds to each block."""

    @abstractmethod
    def forward_flops(self, tokens: int) -> tuple[float, float]:
        """Count the operations of all blocks on one video: in the matrix products, and in attention."""

    @abstractmethod
    def sampling_bytes(self, tokens: float, computing: int) -> int:
        """Estimate the activations of a pass without gradients, at `computing` bytes a value."""

    @abstractmethod
    def block_activations(self, tokens: int, context: int, computing: int, *, is_lora: bool) -> BlockActivations:
        """Estimate a training pass on so many `tokens`, which attend to `context` tokens of text and pictures."""
