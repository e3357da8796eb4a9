"""Replies from a vision-language model behind an OpenAI-compatible endpoint."""

import io
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from PIL.Image import Image

from fastvideo_core.config.extras import require_extra
from fastvideo_core.curation.settings import CaptionSettings
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.backoff import describe
from fastvideo_core.inputs.replies import Reply
from fastvideo_core.media.data_uris import data_uri

API_KEY = "OPENAI_API_KEY"

_NO_KEY = "EMPTY"  # the client needs one, and a server without authentication takes any
_ANSWER_SECONDS = 300
_RETRIES = 5
_FILTERED = ("content_filter", "safety", "prohibited_content", "recitation", "sensitive", "refusal")
_CUT = ("length", "max_tokens", "model_length")
_BROKEN_OFF = ("abort", "error")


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
            cause = _said(describe(error.__cause__ or error))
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
