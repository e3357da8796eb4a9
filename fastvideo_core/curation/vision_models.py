"""Vision-language models that write captions, behind an OpenAI-compatible endpoint or in this process."""

import io
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from PIL.Image import Image

from fastvideo_core.config.extensions import require_extra
from fastvideo_core.curation.folder import Annotation, CurationFolder
from fastvideo_core.curation.settings import CaptionSettings
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.backoff import describe_error
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.locations import is_local, name_of
from fastvideo_core.inputs.captions.replies import (
    REASONING_END,
    REASONING_START,
    Reply,
    caption_or_none,
    ends_within_a_sentence,
)
from fastvideo_core.keys import key_of
from fastvideo_core.media.encoding import data_uri
from fastvideo_core.models.hub import HubRepository
from fastvideo_core.models.repositories import Repository, open_repository
from fastvideo_core.process.hardware import has_cuda

_SUFFIXES = (".safetensors", ".json", ".txt", ".model", ".jinja")

FRAMES = 3
API_KEY = "OPENAI_API_KEY"

_NO_KEY = "EMPTY"  # the client needs one, and a server without authentication takes any
_ANSWER_SECONDS = 300
_RETRIES = 5
_FILTERED = ("content_filter", "safety", "prohibited_content", "recitation", "sensitive", "refusal")
_CUT = ("length", "max_tokens", "model_length")
_BROKEN_OFF = ("abort", "error")

_VIDEO_INSTRUCTION = CaptionSettings.model_fields["caption_instruction"].default
_PHOTO_INSTRUCTION = "Describe this photo in one paragraph: the subject, the setting, the light and the framing."


@dataclass(frozen=True)
class VisionModel:
    """One version of a model in transformers' format."""

    name: str  # as the table shows it
    key: str
    repository: Repository
    files: tuple[str, ...]

    @classmethod
    def pinned(cls, path: str, cache: Cache) -> Self:
        repository = open_repository(path, cache)
        files = tuple(name for name in repository.names() if "/" not in name and name.endswith(_SUFFIXES))
        if "config.json" not in files or not any(name.endswith(".safetensors") for name in files):
            raise RequestError(f"{path} has no config.json with safetensors weights. Give a model of transformers'.")
        name = (
            repository.repo_id if isinstance(repository, HubRepository) else name_of(path) if is_local(path) else path
        )
        return cls(name, key_of(files, repository.digests(files)), repository, files)

    def load(self, processor: Callable[[str], Any], network: Any) -> tuple[Any, Any]:
        import torch

        folder, on_cuda = str(self.repository.fetch(self.files)), has_cuda()
        precision = (
            torch.float32 if not on_cuda else torch.bfloat16 if torch.cuda.is_bf16_supported() else torch.float16
        )
        try:
            return processor(folder), network.from_pretrained(folder, dtype=precision).to("cuda" if on_cuda else "cpu")
        except (ImportError, ValueError, KeyError, TypeError, OSError) as error:
            raise RequestError(
                f"transformers cannot load {self.name} for this ({describe_error(error)}). Install what it names, or choose "
                "another model."
            ) from None


class Embedder:
    """An image model with a pooled output, such as DINOv2, or the image half of CLIP or SigLIP."""

    def __init__(self, model: VisionModel) -> None:
        self._model = model

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        from transformers import AutoImageProcessor, AutoModel

        processor, network = self._model.load(AutoImageProcessor.from_pretrained, AutoModel)
        return processor, getattr(network, "vision_model", network)

    def embed(self, frames: Sequence[Image]) -> Any:
        """Return the mean direction of the frames', as float16 of length 1."""
        import torch
        import torch.nn.functional as F

        processor, network = self._loaded
        pixels = processor(images=list(frames), return_tensors="pt")["pixel_values"].to(network.device, network.dtype)
        with torch.inference_mode():
            pooled = network(pixel_values=pixels).pooler_output.flatten(1).float()
        return F.normalize(F.normalize(pooled).mean(dim=0), dim=0).half().cpu().numpy()


class Endpoint:
    """A server that answers /chat/completions. Threads may share it."""

    def __init__(self, settings: CaptionSettings) -> None:
        require_extra("openai", "curation", "Captioning through an endpoint")
        import openai

        self._url = str(settings.captioner).removesuffix("/chat/completions")
        key = os.environ.get(API_KEY, "").strip() or _NO_KEY
        self._client = openai.OpenAI(base_url=self._url, api_key=key, timeout=_ANSWER_SECONDS, max_retries=_RETRIES)
        self._refused = set[str]()  # the parameters that this server does not take

    def only_model(self) -> str:
        with self._explaining_errors():
            answer = json.loads(self._client.models.with_raw_response.list().text)
        try:
            names = [str(each["id"]) for each in answer["data"]]
        except (KeyError, TypeError):
            names = []
        if len(names) != 1:
            listed = f"{len(names)} models, such as {', '.join(names[:5])}" if names else "no list of its models"
            raise RequestError(f"{self._url} has {listed}. Name one with --captioner-model.")
        return names[0]

    def reply(self, frames: Sequence[Image], instruction: str, model: str, tokens: int) -> Reply:
        content = [{"type": "image_url", "image_url": {"url": _as_jpeg(frame)}} for frame in frames]
        content.append({"type": "text", "text": instruction})
        with self._explaining_errors():
            answer = self._complete({"model": model, "messages": [{"role": "user", "content": content}]}, tokens)
        try:
            return _reply_of(answer["choices"][0])
        except (LookupError, TypeError, AttributeError, ValueError):
            raise WorkError(f"{self._url} answered without a caption: {_said(json.dumps(answer))}") from None

    def _complete(self, request: dict[str, Any], tokens: int) -> Any:
        """Newer hosted models refuse `max_tokens` and `temperature`, while many other servers know only those."""
        import openai

        while True:
            limit = "max_completion_tokens" if "max_tokens" in self._refused else "max_tokens"
            parameters: dict[str, Any] = {limit: tokens}
            if "temperature" not in self._refused:
                parameters["temperature"] = 0
            try:
                return json.loads(self._client.chat.completions.with_raw_response.create(**request, **parameters).text)
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                named = {name for name in ("max_tokens", "temperature") if name in parameters and name in str(error)}
                if not named:
                    raise
                self._refused |= named

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        import openai

        try:
            yield
        except json.JSONDecodeError:
            raise WorkError(f"{self._url} did not answer in JSON. Its URL usually ends in /v1.") from None
        except openai.APIConnectionError as error:
            cause = _said(describe_error(error.__cause__ or error))
            raise WorkError(f"{self._url} failed ({cause}). Check the server, and run again.") from None
        except openai.APIStatusError as error:
            said = f"{self._url} answered {error.status_code}: {_said(error.response.text)}"
            if error.status_code == 401:
                raise RequestError(f"{said} Set {API_KEY} on every node to a valid key.") from None
            if error.status_code == 403:
                raise RequestError(f"{said} Check that the key in {API_KEY} may use this model.") from None
            if error.status_code == 404:
                raise RequestError(f"{said} Check --captioner-model, and that the URL ends in /v1.") from None
            if error.status_code in (400, 413, 422):
                raise WorkError(f"{said} If it takes fewer images, lower --caption-frames.") from None
            raise WorkError(f"{said} Check the server, and run again.") from None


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


def _as_jpeg(frame: Image) -> str:
    frame.save(output := io.BytesIO(), "JPEG", quality=90)
    return data_uri("image/jpeg", output.getvalue())


def _said(text: str) -> str:
    """A server may repeat the key in its answer."""
    key = os.environ.get(API_KEY, "").strip()
    return " ".join((text.replace(key, "...") if key else text).split())[:300]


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
        return Reply(text, is_cut=len(new) >= tokens and not has_ended, marks_reasoning=True)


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


def instruction_for(settings: CaptionSettings, *, is_photo: bool) -> str:
    """The user's own instruction is for videos and photos alike."""
    if is_photo and settings.caption_instruction == _VIDEO_INSTRUCTION:
        return _PHOTO_INSTRUCTION
    return settings.caption_instruction


def write_caption(folder: CurationFolder, annotation: Annotation, caption: str) -> None:
    folder.write(_judged(annotation), caption)


def read_annotation(folder: CurationFolder, annotation: Annotation) -> Any:
    """Return a stored embedding or caption, or None. Release 0.2.0 stored any reply, so those are judged here."""
    if annotation.kind != "caption":
        return folder.read(annotation)
    caption = folder.read(_judged(annotation))
    if caption is not None:
        return caption
    reply = folder.read(annotation)
    if reply is None:
        return None
    instruction = annotation.made_by["instruction"]
    caption = caption_or_none(reply, instruction)
    # Why the reply ended was not stored. A paragraph that breaks off was cut, by a filter or by the limit.
    if caption and instruction == _VIDEO_INSTRUCTION and ends_within_a_sentence(caption):
        return None
    return caption


def _judged(annotation: Annotation) -> Annotation:
    return replace(annotation, made_by={**annotation.made_by, "judged": True})
