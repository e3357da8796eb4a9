"""Captions from a vision-language model: one of transformers', or one behind an OpenAI-compatible endpoint."""

import io
import json
import os
import re
import urllib.error
import urllib.request
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from PIL.Image import Image

from fastvideo_core.curation.settings import CaptionSettings
from fastvideo_core.curation.vision_model import VisionModel
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.backoff import describe, is_storage_error, with_backoff
from fastvideo_core.media.data_uris import data_uri

API_KEY = "OPENAI_API_KEY"

_ANSWER_SECONDS = 300
_MAY_PASS = (408, 409, 425, 429)
_PREAMBLE = re.compile(
    r"(?:in )?(?:this|the) (?:video|image|shot|clip)(?:,| shows| depicts| features)\s+",
    re.IGNORECASE,
)


def tidied(text: str, *, is_cut: bool) -> str:
    """Leave one paragraph, without a model's thinking, its usual opening, or a sentence that it could not finish."""
    text = " ".join(re.sub(r"<think>.*?(</think>|$)", "", text, flags=re.DOTALL).split())
    if opening := _PREAMBLE.match(text):
        text = text[opening.end() : opening.end() + 1].upper() + text[opening.end() + 1 :]
    if is_cut and (whole := re.match(r".*(?:[.!?](?=\s|$)|[。！？])", text)):
        text = whole[0]
    if not text:
        raise WorkError("The captioner gave an empty answer. Raise --caption-tokens, or change --caption-instruction.")
    return text


class Endpoint:
    """A server that answers /chat/completions. Its key is read from the environment at each request."""

    def __init__(self, settings: CaptionSettings) -> None:
        self._settings, self._url = settings, str(settings.captioner).removesuffix("/chat/completions")

    def only_model(self) -> str:
        try:
            names = [str(each["id"]) for each in self._ask("models", None)["data"]]
        except (KeyError, TypeError):
            names = []
        if len(names) != 1:
            listed = f"{len(names)} models, such as {', '.join(names[:5])}" if names else "no list of its models"
            raise RequestError(f"{self._url} has {listed}. Name one with --captioner-model.")
        return names[0]

    def caption(self, frames: Sequence[Image], model: str) -> str:
        content = [{"type": "image_url", "image_url": {"url": _as_jpeg(frame)}} for frame in frames]
        content.append({"type": "text", "text": self._settings.caption_instruction})
        request = {"model": model, "messages": [{"role": "user", "content": content}], "temperature": 0}
        answer = self._ask("chat/completions", request | {"max_tokens": self._settings.caption_tokens})
        try:
            choice = answer["choices"][0]
            return tidied(choice["message"]["content"] or "", is_cut=choice.get("finish_reason") == "length")
        except (LookupError, TypeError):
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

    def __init__(self, settings: CaptionSettings, model: VisionModel) -> None:
        self._settings, self._model = settings, model

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        from transformers import AutoModelForImageTextToText

        return self._model.load(_processor_of_images, AutoModelForImageTextToText)

    def caption(self, frames: Sequence[Image], model: str) -> str:
        import torch

        processor, network = self._loaded
        content = [*({"type": "image"} for _ in frames), {"type": "text", "text": self._settings.caption_instruction}]
        prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        whole = {"do_image_splitting": False} if hasattr(processor.image_processor, "do_image_splitting") else {}
        given = processor(text=[prompt], images=[list(frames)], return_tensors="pt", **whole)
        with torch.inference_mode():
            most = self._settings.caption_tokens
            tokens = network.generate(**given.to(network.device, network.dtype), max_new_tokens=most, do_sample=False)
        new = tokens[0, given["input_ids"].shape[1] :]
        return tidied(processor.tokenizer.decode(new, skip_special_tokens=True), is_cut=len(new) >= most)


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
