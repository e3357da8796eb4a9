"""Replies from a vision-language model: one of transformers', or one behind an OpenAI-compatible endpoint."""

import io
import json
import os
import urllib.error
import urllib.request
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from PIL.Image import Image

from fastvideo_core.curation.replies import REASONING_END, REASONING_START, Reply
from fastvideo_core.curation.settings import CaptionSettings
from fastvideo_core.curation.vision_model import VisionModel
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.backoff import describe, is_storage_error, with_backoff
from fastvideo_core.media.data_uris import data_uri

API_KEY = "OPENAI_API_KEY"

_ANSWER_SECONDS = 300
_MAY_PASS = (408, 409, 425, 429)
_FILTERED = ("content_filter", "safety", "prohibited_content", "recitation", "sensitive", "refusal")
_CUT = ("length", "max_tokens", "model_length")
_BROKEN_OFF = ("abort", "error")


class Endpoint:
    """A server that answers /chat/completions. Its key is read from the environment at each request."""

    def __init__(self, settings: CaptionSettings) -> None:
        self._url = str(settings.captioner).removesuffix("/chat/completions")

    def only_model(self) -> str:
        try:
            names = [str(each["id"]) for each in self._ask("models", None)["data"]]
        except (KeyError, TypeError):
            names = []
        if len(names) != 1:
            listed = f"{len(names)} models, such as {', '.join(names[:5])}" if names else "no list of its models"
            raise RequestError(f"{self._url} has {listed}. Name one with --captioner-model.")
        return names[0]

    def reply(self, frames: Sequence[Image], instruction: str, model: str, tokens: int) -> Reply:
        content = [{"type": "image_url", "image_url": {"url": _as_jpeg(frame)}} for frame in frames]
        content.append({"type": "text", "text": instruction})
        request = {"model": model, "messages": [{"role": "user", "content": content}], "temperature": 0}
        answer = self._ask("chat/completions", request | {"max_tokens": tokens})
        try:
            return _reply_of(answer["choices"][0])
        except (LookupError, TypeError, AttributeError, ValueError):
            raise WorkError(f"{self._url} answered without a caption: {_said(json.dumps(answer))}") from None

    def _ask(self, path: str, body: dict[str, Any] | None) -> Any:
        try:
            return json.loads(self._exchange(f"{self._url}/{path}", body))
        except json.JSONDecodeError:
            raise WorkError(f"{self._url} did not answer in JSON. Its URL usually ends in /v1.") from None
        except Exception as error:
            if not is_storage_error(error):
                raise
            raise WorkError(f"{self._url} failed ({describe(error)}). Check the server, and run again.") from None

    @with_backoff
    def _exchange(self, url: str, body: dict[str, Any] | None) -> bytes:
        payload = json.dumps(body).encode() if body else None
        request = urllib.request.Request(url, payload, {"Content-Type": "application/json"})
        if key := os.environ.get(API_KEY, "").strip():
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with urllib.request.urlopen(request, timeout=_ANSWER_SECONDS) as response:
                data: bytes = response.read()
        except urllib.error.HTTPError as error:
            with error:
                said = f"{url} answered {error.code}: {_said(error.read(2000).decode(errors='replace'))}"
            if error.code in (401, 403):
                raise RequestError(
                    f"{url} answered {error.code}. Set {API_KEY} on every node to a valid key."
                ) from None
            if error.code == 404:
                raise RequestError(f"{said} Check --captioner-model, and that the URL ends in /v1.") from None
            if error.code < 500 and error.code not in _MAY_PASS:
                raise WorkError(f"{said} If it takes fewer images, lower --caption-frames.") from None
            raise
        return data


class LocalCaptioner:
    """Any model of transformers' that takes images and a chat template. Frames go in as images."""

    def __init__(self, model: VisionModel) -> None:
        self._model = model

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        from transformers import AutoModelForImageTextToText

        return self._model.load(_processor_of_images, AutoModelForImageTextToText)

    def reply(self, frames: Sequence[Image], instruction: str, model: str, tokens: int) -> Reply:
        import torch

        processor, network = self._loaded
        content = [*({"type": "image"} for _ in frames), {"type": "text", "text": instruction}]
        prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        whole = {"do_image_splitting": False} if hasattr(processor.image_processor, "do_image_splitting") else {}
        given = processor(text=[prompt], images=[list(frames)], return_tensors="pt", **whole)
        with torch.inference_mode():
            given = given.to(network.device, network.dtype)
            generated = network.generate(**given, max_new_tokens=tokens, do_sample=False)
        new = generated[0, given["input_ids"].shape[1] :].tolist()
        ends = network.generation_config.eos_token_id
        has_ended = new[-1] in (ends if isinstance(ends, list) else [ends])
        text = _opening_tag_of(prompt) + _decoded(processor.tokenizer, new)
        return Reply(text, is_cut=len(new) >= tokens and not has_ended)


def _reply_of(choice: dict[str, Any]) -> Reply:
    """Read one choice of a chat completion. Reasoning in fields or parts of its own is left out."""
    finish = str(choice.get("finish_reason")).lower()
    if finish in _BROKEN_OFF:
        raise ValueError(finish)
    message = choice.get("message") or {}
    content = message.get("content") or ""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    text = "".join(part["text"] for part in parts if part["type"] == "text")
    refusal = "".join(each.get("refusal") or "" for each in (message, *parts))
    if text.strip() == str(message.get("reasoning_content") or message.get("reasoning")).strip():
        text = ""  # a server that finds no end of the reasoning may give it in both fields
    return Reply(text, is_cut=finish in _CUT, is_filtered=finish in _FILTERED, refusal=refusal)


def _opening_tag_of(prompt: str) -> str:
    """Return the tag with which a chat template has begun the model's reasoning, if it has."""
    last_line = prompt.rstrip().rpartition("\n")[2]
    return next((tag[0] for tag in REASONING_START.finditer(last_line) if tag.end() == len(last_line)), "")


def _decoded(tokenizer: Any, tokens: list[int]) -> str:
    """Leave out the special tokens, unless they mark reasoning."""
    marked: str = tokenizer.decode(tokens, skip_special_tokens=False)
    if not REASONING_START.search(marked) and not REASONING_END.search(marked):
        return str(tokenizer.decode(tokens, skip_special_tokens=True))
    return marked.removesuffix(tokenizer.eos_token or "")


def _processor_of_images(folder: str) -> Any:
    """Leave out a processor's half for videos, which needs torchvision."""
    import transformers
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    kind = transformers.AutoConfig.from_pretrained(folder).model_type
    name = "Idefics3Processor" if kind == "smolvlm" else PROCESSOR_MAPPING_NAMES.get(kind, "AutoProcessor")
    whole = getattr(transformers, name)
    if "video_processor" not in getattr(whole, "get_attributes", list)():
        return whole.from_pretrained(folder)
    attributes = [each for each in whole.get_attributes() if each != "video_processor"]
    of_images: Any = type(name, (whole,), {"get_attributes": classmethod(lambda _: attributes)})
    return of_images.from_pretrained(folder)


def _as_jpeg(frame: Image) -> str:
    frame.save(output := io.BytesIO(), "JPEG", quality=90)
    return data_uri("image/jpeg", output.getvalue())


def _said(text: str) -> str:
    """A server may repeat the key in its answer."""
    key = os.environ.get(API_KEY, "").strip()
    return " ".join((text.replace(key, "...") if key else text).split())[:300]
