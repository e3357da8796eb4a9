"""What LTX-2's configs say of its audio branch: the shapes of its inputs, and the memory that it adds."""

from dataclasses import dataclass, field
from typing import Any

from fastvideo_core.models.families.ltx2.configs import TEXT_LENGTH, Ltx2Size
from fastvideo_core.models.geometry import AudioGeometry, BlockActivations
from fastvideo_core.models.model import Model

COMPONENTS = ("audio_vae", "vocoder")
DECODING_BYTES = 2 * 10**9  # the weights of both components in float32, and the vocoder's activations for 20 seconds

_MEL_FRAMES_PER_TOKEN = 4
_MAX_TOKENS = 500  # the positions reach 20 seconds


def audio_geometry(model: Model) -> AudioGeometry | None:
    """Return None if the model lacks a component for sound, as a transformer's single file may."""
    for component in COMPONENTS:
        has_weights = any(name.endswith(".safetensors") for name in model.files.get(component, ()))
        if component not in model.configs or (model.has_weights and not has_weights):
            return None
    transformer = model.configs["transformer"]
    vae = model.configs["audio_vae"]
    projects_text = transformer.get("use_prompt_embeddings", True)
    return AudioGeometry(
        sample_rate=vae["sample_rate"],
        tokens_per_second=vae["sample_rate"] / vae["mel_hop_length"] / _MEL_FRAMES_PER_TOKEN,
        channels=transformer["audio_in_channels"],
        text_dim=transformer["caption_channels" if projects_text else "audio_cross_attention_dim"],
    )


@dataclass(frozen=True)
class Ltx2AudioSize(Ltx2Size):
    """The size of the whole transformer. The audio's few tokens are counted as those of the longest video."""

    audio_width: int = field(kw_only=True)

    @classmethod
    def of(cls, video: Ltx2Size, config: dict[str, Any]) -> "Ltx2AudioSize":
        audio_layers = {
            "block": video.block + video.unused // video.layers,
            "block_tensors": video.block_tensors + 48 + 8 * video.has_gates,
            "lora_tensors": video.lora_tensors + 32,
            "unused": 0,
            "audio_width": config["audio_num_attention_heads"] * config["audio_attention_head_dim"],
        }
        return cls(**vars(video) | audio_layers)

    def lora_block(self, rank: int) -> int:
        return super().lora_block(rank) + rank * (28 * self.audio_width + 4 * self.width)

    def forward_flops(self, tokens: int) -> tuple[float, float]:
        """Add the video's side of the attention to and from the audio. The audio's own tokens cost under 1%."""
        products, attention = super().forward_flops(tokens)
        return products + self.layers * 8 * tokens * self.width * self.audio_width, attention

    def token_modulation_bytes(self, tokens: int, computing: int) -> tuple[int, int]:
        """Add the two scales and two shifts of the attention to and from the audio."""
        in_each_block, once = super().token_modulation_bytes(tokens, computing)
        hidden = tokens * self.width * computing
        return in_each_block + 2 * hidden, once + 4 * hidden

    def block_activations(self, tokens: int, context: int, computing: int, *, is_lora: bool) -> BlockActivations:
        """The factors come from a trace, as the video's do."""
        video = super().block_activations(tokens, context, computing, is_lora=is_lora)
        videos = max(1, context // TEXT_LENGTH)
        audio = videos * _MAX_TOKENS * self.audio_width * computing
        text = context * self.audio_width * computing
        crossing = tokens * self.audio_width * computing  # the video's queries, keys or values for the audio
        in_float32 = tokens * self.width * 4
        modulated = 3 * video.hidden + in_float32 if is_lora else 5 * video.hidden + 2 * in_float32
        return BlockActivations(
            hidden=video.hidden + audio,
            whole=video.whole + modulated + 10 * crossing + 60 * audio + 8 * text,
            products=video.products + 2 * video.hidden + 7 * crossing + 28 * audio + 4 * text,
            working=video.working,
        )
