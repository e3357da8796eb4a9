"""Filling `[trigger]` with the word that the sampled model was trained with."""

from dataclasses import replace

from fastvideo_core.errors import RequestError
from fastvideo_core.inputs.prompts.prompt_file import ValidationRow
from fastvideo_core.inputs.samples.selection import filled_in, has_placeholder
from fastvideo_core.models.model import Model


def trigger_words(model: Model) -> list[str]:
    """List the different words of a model and its LoRAs."""
    sources = [model.metadata, *(lora.metadata for lora in model.loras)]
    return list(dict.fromkeys(each.trigger_word for each in sources if each.trigger_word))


def trigger_word_of(model: Model) -> str | None:
    """Return the model's word, if it has exactly one."""
    words = trigger_words(model)
    return words[0] if len(words) == 1 else None


def filled_text(text: str, model: Model, where: str) -> str:
    """Put the model's word in the place of `[trigger]`, which is never encoded as text."""
    words = trigger_words(model)
    if len(words) > 1 and has_placeholder(text):
        raise RequestError(
            f"{where} has [trigger], but the model and its LoRAs have several trigger words: {', '.join(words)}. "
            "Write those that you mean in its place."
        )
    remedy = f"Neither the model nor a LoRA on it records one, so write the word itself in its place ({where})."
    return filled_in(text, trigger_word_of(model), remedy)


def filled_row(row: ValidationRow, model: Model, negative_prompt: str | None) -> ValidationRow:
    """Fill the row's prompt and its negative prompt. `negative_prompt` is the one for a row that has none."""
    options = row.options
    if options.negative_prompt is not None:
        options = replace(options, negative_prompt=filled_text(options.negative_prompt, model, row.where))
    elif negative_prompt and has_placeholder(negative_prompt):
        options = replace(options, negative_prompt=filled_text(negative_prompt, model, "--negative-prompt"))
    return replace(row, caption=filled_text(row.caption, model, row.where), options=options)
