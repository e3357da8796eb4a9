"""Judging a captioner's reply: the caption that it holds, or why it holds none. Nothing here talks to a model."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher

from fastvideo_core.errors import WorkError
from fastvideo_core.files.rejections import Reason, RejectedError
from fastvideo_core.inputs.captions.reply_phrases import CLOSING, PREAMBLE, REASONING, REFUSAL

TOKENS_FOR_REASONING = 2048

_TAG = r"(?:\w+:)?(?:think|thinking|thought|thoughts|reason|reasoning|analysis|reflection|scratchpad)"
REASONING_START = re.compile(
    rf"<{_TAG}>|\[{_TAG}\]|◁think▷|<\|(?:begin_of_thought|start_thinking)\|>|<\|channel\|?>(?:analysis|thought)",
    re.IGNORECASE,
)
REASONING_END = re.compile(
    rf"</{_TAG}>|\[/{_TAG}\]|◁/think▷|<\|(?:end_of_thought|end_thinking)\|>|<\|channel\|>final|<channel\|>"
    r"|assistantfinal|\bfinal (?:answer|caption|description)\**:",
    re.IGNORECASE,
)

# Any other tag may be a trigger word, such as <sks>.
_MARKUP_TAG = re.compile(
    r"</\w+>|<(\w+)>(?=.*</\1>)|<(?:answer|caption|p|br ?/?|s|eos|pad|unk|\w+_of_\w+)>", re.IGNORECASE | re.DOTALL
)
_SENTENCE_END = r"""[.!?]["'”’)]*(?=\s|$)|[。！？।؟][”」]?"""
_SENTENCE = re.compile(rf".+?(?:{_SENTENCE_END}|$)\s*")
_WHOLE_SENTENCES = re.compile(rf".*(?:{_SENTENCE_END})")
_QUOTATION = re.compile(r""""[^"]*"|“[^”]*”|«[^»]*»|「[^」]*」|(?<!\w)['‘].*?['’](?!\w)""")
_REPEATED_WORDS = re.compile(r"\b((?:\w+ ){1,8}?)\1{3,}")
_REPEATED_CHARACTERS = re.compile(r"(\D{1,20}?)\1{7,}")
_LEAST_LIKENESS_OF_ECHO = 0.85


@dataclass(frozen=True)
class Reply:
    """What a model has answered, apart from any reasoning that its server gives in a field of its own."""

    text: str
    is_cut: bool = False  # by the limit on tokens
    is_filtered: bool = False  # cut or withheld by the server's content filter
    refusal: str = ""  # the server's own field for one
    marks_reasoning: bool = False  # whether any reasoning is sure to have its opening tag


class UnfinishedReplyError(WorkError):
    """The reply ends before its caption. Unlike a refusal, that is the fault of the settings or of the server."""


def ask_for_caption(ask: Callable[[int], Reply], instruction: str, tokens: int) -> str:
    """Get a caption from `ask`, which takes a limit on tokens.

    A reply that the limit has cut may be reasoning whose closing tag was still to come. Only a longer reply can tell.
    """
    reply = ask(tokens)
    if not reply.is_cut:
        return caption_in(reply, instruction)
    beginning = ""
    with suppress(UnfinishedReplyError):
        beginning = caption_in(reply, instruction)
    if beginning and reply.marks_reasoning:
        return beginning
    caption = caption_in(ask(tokens + TOKENS_FOR_REASONING), instruction)
    return beginning if beginning and caption.startswith(beginning) else caption


def caption_in(reply: Reply, instruction: str = "") -> str:
    """Return the caption as one plain paragraph. Raises `RejectedError` or `UnfinishedReplyError` if there is none."""
    if reply.refusal:
        raise _no_caption("The captioner declined", reply.refusal)
    if reply.is_filtered:
        raise _no_caption("The server's content filter stopped the captioner", reply.text)
    answer = _without_markup(_without_reasoning(reply.text))
    sentences = _without_opening(_sentences(answer), instruction)
    if not any(character.isalnum() for character in "".join(sentences)):
        if answer and not reply.is_cut:
            raise _no_caption("The captioner described nothing", answer)
        raise _unfinished("The captioner gave an empty answer, or only its reasoning.")
    if any(_begins_with(REASONING, sentence) for sentence in sentences):
        if reply.is_cut:
            raise _unfinished("The captioner was still reasoning when it reached its limit of tokens.")
        raise _no_caption("The captioner gave its reasoning in place of a caption", answer)
    if _begins_with(REFUSAL, sentences[0]):
        raise _no_caption("The captioner declined", answer)
    caption = "".join(each for each in sentences if not _is_said_to_the_user(each)).strip()
    if not caption:
        raise _no_caption("The captioner described nothing", answer)
    if _is_loop(caption):
        raise _no_caption("The captioner repeated itself", caption)
    return _without_unfinished_end(caption) if reply.is_cut else caption


def caption_or_none(text: str, instruction: str = "") -> str | None:
    """Judge a model's text that was stored without the rest of its reply."""
    try:
        return caption_in(Reply(text), instruction)
    except (RejectedError, UnfinishedReplyError):
        return None


def ends_within_a_sentence(text: str) -> bool:
    """Say whether the text begins as a sentence does, and does not end as one."""
    return text[:1].isupper() and not _WHOLE_SENTENCES.fullmatch(text)


def _no_caption(cause: str, text: str) -> RejectedError:
    said = " ".join(text.split())[:80]
    remedy = "Write its caption in the table, or change --captioner or --caption-instruction."
    return RejectedError(Reason.NO_CAPTION, f'{cause}: "{said}". {remedy}')


def _unfinished(cause: str) -> UnfinishedReplyError:
    return UnfinishedReplyError(f"{cause} Raise --caption-tokens, or change --caption-instruction.")


def _without_reasoning(text: str) -> str:
    """A chat template may hold the opening tag, and the limit on tokens may come before the closing one."""
    *earlier, last = REASONING_END.split(text)
    if earlier and not last.strip() and REASONING_START.search(earlier[-1]):
        last = earlier[-1]  # the reasoning follows the answer
    return REASONING_START.split(last)[0]


def _without_markup(text: str) -> str:
    """Leave the words of JSON, Markdown, HTML and a model's special tokens, on one line."""
    text = re.sub(r"```(?:json|text|markdown|plaintext)?|<\|[^<>]*\|>", " ", text)
    text = _MARKUP_TAG.sub(" ", text).strip()
    if re.match(r'\[?\s*\{\s*"|\[\s*"', text):
        text = _text_of_json(text)
    text = re.sub(r"(?m)^\s*(?:#+ [^\n.]*|\*\*[^\n*.]*\*\*:?|[-*_=]{3,}) *\n", "", text)  # headings and rules
    text = re.sub(r"(?m)^\s*(?:#+|[-*•>]|\d\.) +", "", text)
    text = re.sub(r"(?<!\S)- (?=\*\*)", "", text)  # a list whose lines have been joined
    text = re.sub(r"(?<![\w*])(\*{1,3}|__|`)(?=\S)(.+?)(?<=\S)\1(?![\w*])", r"\2", text)
    return _unquoted(" ".join(text.replace("**", "").split()))


def _text_of_json(text: str) -> str:
    """Return the caption's field. An object with other fields is a structured caption, and stays as it is."""
    try:
        value = json.loads(text)
    except ValueError:
        return ""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, dict):
        if value.keys() & {"error", "refusal"}:
            return ""
        fields = {name.lower(): field for name, field in value.items()}
        value = next((fields[name] for name in ("caption", "description", "answer", "text") if name in fields), text)
    return value if isinstance(value, str) else text


def _unquoted(text: str) -> str:
    return text[1:-1].strip() if _QUOTATION.fullmatch(text) and not _QUOTATION.search(text[1:-1]) else text


def _sentences(text: str) -> list[str]:
    """Split a line into sentences, each with the space after it. No sentence ends within a quotation."""
    masked = _QUOTATION.sub(lambda quotation: "x" * (len(quotation[0]) - 2) + quotation[0][-2:], text)
    return [text[each.start() : each.end()] for each in _SENTENCE.finditer(masked)]


def _without_opening(sentences: list[str], instruction: str) -> list[str]:
    """Remove what comes before the description: an echo of the instruction, and words such as "Sure! Here it is:"."""
    asked = [_words(each) for each in _sentences(" ".join(instruction.split()))]
    while sentences:
        first, *rest = sentences
        if _is_echo(first, asked):
            sentences = rest
        elif preamble := PREAMBLE.match(_with_plain_apostrophes(first)):
            text = _unquoted("".join(sentences)[preamble.end() :].strip())
            sentences = _sentences(text[:1].upper() + text[1:])
        else:
            break
    return sentences


def _is_echo(sentence: str, asked: list[list[str]]) -> bool:
    words = _words(sentence.removeprefix("User:"))
    return any(
        SequenceMatcher(None, words, each).ratio() >= _LEAST_LIKENESS_OF_ECHO
        or (len(words) >= 4 and words == each[: len(words)])
        for each in asked
    )


def _is_said_to_the_user(sentence: str) -> bool:
    return _begins_with(CLOSING, sentence) or _begins_with(REFUSAL, sentence)


def _begins_with(phrases: re.Pattern[str], sentence: str) -> bool:
    """Words that the sentence quotes, as from a sign, are not the model's own."""
    own_words = _QUOTATION.sub("it", _with_plain_apostrophes(sentence)).strip()
    return phrases.match(own_words) is not None


def _with_plain_apostrophes(text: str) -> str:
    return text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def _is_loop(caption: str) -> bool:
    own_words = _QUOTATION.sub(lambda quotation: str(quotation.start()), caption)  # a sign or a chant may repeat
    words = _words(own_words)
    triples = list(zip(words, words[1:], words[2:], strict=False))
    if len(triples) >= 10 and len(set(triples)) < len(triples) / 2:
        return True
    return bool(_REPEATED_WORDS.search(" ".join(words) + " ") or _REPEATED_CHARACTERS.search(own_words))


def _without_unfinished_end(caption: str) -> str:
    if whole := _WHOLE_SENTENCES.match(caption):
        return whole[0]
    raise _unfinished("The captioner reached its limit of tokens within its first sentence.")
