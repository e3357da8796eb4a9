"""Tests captioning with a local model: a tiny, randomly initialised Qwen2.5-VL."""

import json

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration

from fastvideo_core.errors import RequestError, WorkError
from tests.support import reference
from tests.support.footage import curate, film, rows_of, shot

SPECIAL_TOKENS = ["<|endoftext|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
TEMPLATE = (
    "{% for part in messages[0].content %}{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}"
)


def write_qwen(folder, template=TEMPLATE):
    """Save the tiny model. It replies with random words, and is forced to end its reply at the token limit."""
    words = Tokenizer(
        models.WordLevel({word: at for at, word in enumerate([*SPECIAL_TOKENS, *map(str, range(200))])}, "0")
    )
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.add_special_tokens(SPECIAL_TOKENS)
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token=SPECIAL_TOKENS[0]).save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(template)
    kinds = {"image_processor_type": "Qwen2VLImageProcessor", "processor_class": "Qwen2_5_VLProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(kinds | {"min_pixels": 3136, "max_pixels": 12845056}))
    text = {"vocab_size": 205, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0}
    text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}, "initializer_range": 0.5}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    tokens = {"vision_start_token_id": 1, "vision_end_token_id": 2, "image_token_id": 3, "video_token_id": 4}
    torch.manual_seed(0)
    config = Qwen2_5_VLConfig(text_config=text, vision_config=vision | {"initializer_range": 0.5}, **tokens)
    model = Qwen2_5_VLForConditionalGeneration(config)
    model.generation_config.update(forced_eos_token_id=0, no_repeat_ngram_size=1)
    model.save_pretrained(folder)
    return folder


def test_captions_depend_on_the_frames_and_stay_cached_when_the_model_is_moved(tmp_path):
    film(tmp_path / "in/a.mp4", shot(1), shot(2))
    curate(tmp_path / "in", out := tmp_path / "out", captioner=write_qwen(tmp_path / "qwen"), caption_tokens=8)
    first, second = rows_of(out)
    assert first["caption"] != second["caption"]
    assert first["caption_by"] == "model:qwen"
    moved = (tmp_path / "qwen").rename(tmp_path / "moved")
    assert curate(tmp_path / "in", out, captioner=moved, caption_tokens=8).decoded == 0


def test_unclosed_reasoning_opened_by_the_chat_template_is_not_used_as_a_caption(tmp_path):
    film(tmp_path / "in/a.mp4", shot(1))
    thinker = write_qwen(tmp_path / "qwen", TEMPLATE + "<think>\n")
    with pytest.raises(WorkError, match="only its reasoning"):
        curate(tmp_path / "in", tmp_path / "out", captioner=thinker, caption_tokens=8)


def test_text_only_model_is_rejected_as_a_captioner(tmp_path):
    film(tmp_path / "in/a.mp4", shot(1))
    with pytest.raises(RequestError, match="cannot load text_encoder"):
        curate(tmp_path / "in", tmp_path / "out", captioner=reference.T2V / "text_encoder")
