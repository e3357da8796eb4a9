"""A curation's captioners, local or at an OpenAI-style endpoint."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from PIL.Image import Image

from fastvideo_core.config.extensions import require_extra
from fastvideo_core.curation.settings import CaptionSettings
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.backoff import describe_error
from fastvideo_core.inputs.captions.replies import REASONING_END, REASONING_START, Reply
from fastvideo_core.media.encoding import image_uri
from fastvideo_core.models.vision import VisionModel

API_KEY = "OPENAI_API_KEY"

_PLACEHOLDER_API_KEY = "EMPTY"  # the client needs a key, and a server without authentication takes any
_TIMEOUT_SECONDS = 300
_RETRIES = 5
# The values of `finish_reason` that various servers give.
_FILTERED_REASONS = ("content_filter", "safety", "prohibited_content", "recitation", "sensitive", "refusal")
_TRUNCATED_REASONS = ("length", "max_tokens", "model_length")
_ABORTED_REASONS = ("abort", "error")


class EndpointCaptioner:
    """Asks a server with a /chat/completions route for captions. Threads may share one instance."""

    def __init__(self, settings: CaptionSettings) -> None:
        require_extra("openai", "curation", "Captioning through an endpoint")
        import openai

        self._url = str(settings.captioner).removesuffix("/chat/completions")
        key = os.environ.get(API_KEY, "").strip() or _PLACEHOLDER_API_KEY
        self._client = openai.OpenAI(base_url=self._url, api_key=key, timeout=_TIMEOUT_SECONDS, max_retries=_RETRIES)
        self._rejected_parameters = set[str]()

    def only_model(self) -> str:
        """Return the name of the server's model. A server with several models, or none, is an error."""
        with self._translate_errors():
            answer = json.loads(self._client.models.with_raw_response.list().text)
        try:
            names = [str(model["id"]) for model in answer["data"]]
        except (KeyError, TypeError):
            names = []
        if len(names) != 1:
            listed = f"{len(names)} models, such as {', '.join(names[:5])}" if names else "no list of its models"
            raise RequestError(f"{self._url} has {listed}. Name one with --captioner-model.")
        return names[0]

    def reply(self, frames: Sequence[Image], instruction: str, model: str, tokens: int) -> Reply:
        uris = [image_uri(frame, "JPEG", quality=90) for frame in frames]
        content = [{"type": "image_url", "image_url": {"url": uri}} for uri in uris]
        content.append({"type": "text", "text": instruction})
        with self._translate_errors():
            answer = self._complete({"model": model, "messages": [{"role": "user", "content": content}]}, tokens)
        try:
            return _parse_choice(answer["choices"][0])
        except (LookupError, TypeError, AttributeError, ValueError):
            raise WorkError(f"{self._url} answered without a caption: {_redact(json.dumps(answer))}") from None

    def _complete(self, request: dict[str, Any], tokens: int) -> Any:
        """Send a chat request, and retry it without any parameter that the server rejects.

        Newer hosted models refuse `max_tokens` and `temperature`, while many other servers know only those.
        """
        import openai

        while True:
            limit = "max_completion_tokens" if "max_tokens" in self._rejected_parameters else "max_tokens"
            parameters: dict[str, Any] = {limit: tokens}
            if "temperature" not in self._rejected_parameters:
                parameters["temperature"] = 0
            try:
                return json.loads(self._client.chat.completions.with_raw_response.create(**request, **parameters).text)
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                rejected = {name for name in ("max_tokens", "temperature") if name in parameters and name in str(error)}
                if not rejected:
                    raise
                self._rejected_parameters |= rejected

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Turn the client's exceptions into our own errors, each with a remedy."""
        import openai

        try:
            yield
        except json.JSONDecodeError:
            raise WorkError(f"{self._url} did not answer in JSON. Its URL usually ends in /v1.") from None
        except openai.APIConnectionError as error:
            cause = _redact(describe_error(error.__cause__ or error))
            raise WorkError(f"{self._url} failed ({cause}). Check the server, and run again.") from None
        except openai.APIStatusError as error:
            message = f"{self._url} answered {error.status_code}: {_redact(error.response.text)}"
            if error.status_code == 401:
                raise RequestError(f"{message} Set {API_KEY} on every node to a valid key.") from None
            if error.status_code == 403:
                raise RequestError(f"{message} Check that the key in {API_KEY} may use this model.") from None
            if error.status_code == 404:
                raise RequestError(f"{message} Check --captioner-model, and that the URL ends in /v1.") from None
            if error.status_code in (400, 413, 422):
                raise WorkError(f"{message} If it takes fewer images, lower --caption-frames.") from None
            raise WorkError(f"{message} Check the server, and run again.") from None


def _parse_choice(choice: dict[str, Any]) -> Reply:
    """Read one choice of a chat completion. Reasoning that comes in separate fields or parts is left out."""
    finish = str(choice.get("finish_reason")).lower()
    if finish in _ABORTED_REASONS:
        raise ValueError(finish)
    message = choice.get("message") or {}
    content = message.get("content") or ""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    text = "".join(part["text"] for part in parts if part["type"] == "text")
    refusal = "".join(part.get("refusal") or "" for part in (message, *parts))
    if text.strip() == str(message.get("reasoning_content") or message.get("reasoning")).strip():
        text = ""  # a server that finds no end of the reasoning may give it in both fields
    return Reply(text, is_cut=finish in _TRUNCATED_REASONS, is_filtered=finish in _FILTERED_REASONS, refusal=refusal)


def _redact(text: str) -> str:
    """Shorten a server's answer for an error message, and hide the API key, which a server may echo."""
    key = os.environ.get(API_KEY, "").strip()
    return " ".join((text.replace(key, "...") if key else text).split())[:300]


class LocalCaptioner:
    """Captions with any transformers model that takes images and a chat template. Frames go in as images."""

    def __init__(self, model: VisionModel) -> None:
        from transformers import AutoModelForImageTextToText

        self._processor, self._network = model.load(_load_image_processor, AutoModelForImageTextToText)

    def reply(self, frames: Sequence[Image], instruction: str, model: str, tokens: int) -> Reply:
        import torch

        processor = self._processor
        content = [*({"type": "image"} for _ in frames), {"type": "text", "text": instruction}]
        prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        options = {"do_image_splitting": False} if hasattr(processor.image_processor, "do_image_splitting") else {}
        inputs = processor(text=[prompt], images=[list(frames)], return_tensors="pt", **options)
        with torch.inference_mode():
            inputs = inputs.to(self._network.device, self._network.dtype)
            generated = self._network.generate(**inputs, max_new_tokens=tokens, do_sample=False)
        new_tokens = generated[0, inputs["input_ids"].shape[1] :].tolist()
        end_tokens = self._network.generation_config.eos_token_id
        has_ended = new_tokens[-1] in (end_tokens if isinstance(end_tokens, list) else [end_tokens])
        # The prompt may end with a tag, such as <think>, that opens the model's reasoning.
        last_line = prompt.rstrip().rpartition("\n")[2]
        opening_tag = next((tag[0] for tag in REASONING_START.finditer(last_line) if tag.end() == len(last_line)), "")
        text = opening_tag + _decode_reply(processor.tokenizer, new_tokens)
        return Reply(text, is_cut=len(new_tokens) >= tokens and not has_ended, marks_reasoning=True)


def _decode_reply(tokenizer: Any, tokens: list[int]) -> str:
    """Decode generated tokens. Special tokens are left out, unless the reply uses them to mark reasoning."""
    marked: str = tokenizer.decode(tokens, skip_special_tokens=False)
    if not REASONING_START.search(marked) and not REASONING_END.search(marked):
        return str(tokenizer.decode(tokens, skip_special_tokens=True))
    return marked.removesuffix(tokenizer.eos_token or "")


def _load_image_processor(folder: str) -> Any:
    """Load a model's processor without its video processor, which needs torchvision."""
    import transformers
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    model_type = transformers.AutoConfig.from_pretrained(folder).model_type
    name = "Idefics3Processor" if model_type == "smolvlm" else PROCESSOR_MAPPING_NAMES.get(model_type, "AutoProcessor")
    processor_class = getattr(transformers, name)
    if "video_processor" not in getattr(processor_class, "get_attributes", list)():
        return processor_class.from_pretrained(folder)
    attributes = [attribute for attribute in processor_class.get_attributes() if attribute != "video_processor"]
    images_only_class: Any = type(name, (processor_class,), {"get_attributes": classmethod(lambda _: attributes)})
    return images_only_class.from_pretrained(folder)
