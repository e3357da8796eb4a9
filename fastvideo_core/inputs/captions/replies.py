"""Extracts the caption from a captioning model's reply, or says why the reply holds none.

Reasoning, markup and remarks to the user are removed. Refusals and repetition loops are rejected.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher

from fastvideo_core.errors import WorkError
from fastvideo_core.files.rejections import Reason, RejectedError


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns), re.IGNORECASE)


_MEDIA = r"(?:image|picture|photo|photograph|video|frame|clip|shot|footage|attachment|file)s?"
_THIS_CLIP = r"(?:this|the) (?:video|image|shot|clip|photo|photograph|picture)(?: clip| shot)?"
_CANNOT = (
    r"(?:can ?not|can't|could ?not|couldn't|won't|will not|do not|don't|did not|didn't|shouldn't|should not|must not"
    r"|unable|not able|not allowed|not permitted|not going to|not comfortable|not sure|refuse|decline|lack"
    r"|have no|see no|rather not|prefer not)"
)
_I_CANNOT = rf"i(?:'m|'d|'ll| am| was| would| must| have to)? (?:\w+ly |still |be )?{_CANNOT}"
_APOLOGY = r"(?:(?:i'm|i am|we're|we are) )?(?:(?:so|very|really|truly) )?sorry|i apologi[sz]e|(?:my )?apologies"

# Each of these four patterns is matched at the start of a sentence. First, a model that declines to answer.
REFUSAL = _any_of(
    rf"(?:{_APOLOGY})(?:[.!]*$|,? (?:but|i|that|this|there|no|it|as|for)\b)",
    rf"(?:i'm|i am) afraid\b|(?:unfortunately|regrettably),? (?:i|no|there|this|that|it|the {_MEDIA})\b",
    r"(?:as|i'm|i am) (?:just |only )?an? (?:ai|artificial intelligence|(?:large )?language model|text-\w+)"
    r"(?: \w+){0,2}(?:[,.]| (?:i|and)\b)",
    rf"(?:(?:however|but),? )?{_I_CANNOT}",
    # After other words too, unless those introduce what a sign or a person says.
    rf"(?:(?!\b(?:say|read|text|sign|word|writ|subtitle)).){{0,150}}\b{_I_CANNOT}(?: to)? "
    r"(?:help|assist|describe|provide|comply|fulfil|process|view|caption|generate|continue|do that|see any)",
    r"my (?:\w+ )?(?:guidelines|polic(?:y|ies)|programming|rules) (?:do not|don't|does not|doesn't|prevent|prohibit)",
    r"(?:unable to|cannot|can't|could not|failed to) (?:\w+ly )?(?:describe|process|see|view|help|assist|comply|load)",
    rf"(?:there (?:is|are|was|were|seems to be|appears to be) )?no {_MEDIA}(?: or \w+)?"
    r"(?: (?:was|were|is|are|has been|have been))?(?: (?:provided|attached|uploaded|included|given|found|received"
    r"|shared|available|to describe|here|in your)\b|\.?$)",
    rf"it (?:seems|appears|looks)(?: like| that| as if)? (?:you\b.*\b{_MEDIA}|(?:there \w+ )?no {_MEDIA})",
    rf"you (?:have not|haven't|did not|didn't|forgot to)\b.*\b{_MEDIA}",
    rf"(?:the|your|this|these) (?:{_MEDIA}|content)(?: you \w+)? "
    r"(?:did not|didn't|failed to|could not be|couldn't be|cannot be|can't be)"
    r" (?:load|upload|come through|process|display|view|describ|attach|open)",
    r"(?:please|(?:could|can) you(?: please)?) (?:re-?)?(?:provide|upload|share|attach|send|try)\b",
    r"(?:this|that|the|your|these) (?:\w+ )?(?:request|prompt|content|response|input|output|image|video)s?\b.{0,60}"
    r"\b(?:violat\w+|against|blocked|flagged|filtered)\b.{0,40}\b(?:polic(?:y|ies)|guidelines|moderation|safety)\b",
    r"(?:that|this)(?:'s| is)(?: not|n't) something i\b",
    r"it (?:is not|isn't|would not be|wouldn't be) (?:possible|appropriate)(?: for me)? to (?:describe|provide)",
    r"\W*(?:(?:content|request|response) (?:was |has been )?)?(?:blocked|filtered|removed|refused|redacted)\W*$",
    r"\W*(?:n/a|none|null|unknown|error|no (?:caption|description)(?: available)?)\W*$|error(?: code)?:",
    # Chinese, Japanese and Korean
    r"(?:很|非常|十分)?抱歉|对不起|對不起|不好意思|作为一?个?(?:AI|人工智能)|请(?:提供|上传)",
    r"我(?:目前|暂时)?(?:无法|無法|不能|看不到|没有看到|沒有看到)",
    r"申し訳|すみません|ごめんなさい|残念ながら|.{0,40}(?:説明|お手伝い|お答え|対応|提供)(?:することは|は)?できません",
    r"죄송|미안하지만|.{0,40}(?:설명할|도와드릴|제공할|드릴) 수 없",
    # Spanish, Portuguese, French, Italian, German and Dutch
    r"lo siento\b|lo lamento\b|no puedo\b|no veo ninguna\b|sinto muito\b|desculpe\b|(?:eu )?não (?:posso|consigo)\b",
    r"(?:je suis )?désolée?[,.]|je suis désolé|(?:malheureusement, )?je ne (?:peux|vois|suis pas en mesure)\b",
    r"mi (?:di)?spiace\b|(?:purtroppo )?non (?:posso|riesco|sono in grado)\b",
    r"(?:es )?tut mir leid\b|entschuldigung,|leider kann ich\b|(?:ich kann|ich sehe|\w+ kann ich)\b.*\b(?:nicht|kein)",
    r"het spijt me\b|(?:sorry, )?(?:maar )?ik kan\b.*\b(?:niet|geen)\b",
    # Russian, Ukrainian, Polish, Turkish, Arabic, Hindi, Vietnamese, Indonesian and Thai
    r"извините|простите|к сожалению|я не (?:могу|вижу|можу)|вибачте|на жаль",
    r"przepraszam\b|przykro mi\b|nie mogę\b|üzgünüm\b|maalesef\b",
    r"عذر[اً]|آسف|أنا آسف|لا (?:يمكنني|أستطيع)|क्षमा करें|माफ़? (?:कीजिए|करें)|मुझे खेद",
    r"(?:tôi )?xin lỗi|tôi không thể|(?:mohon )?maaf,|saya tidak (?:bisa|dapat)|ขออภัย",
)

# A model that plans its answer.
REASONING = _any_of(
    r"(?:(?:okay|ok|alright|all right|so|well|got it|first|now|next|then|hmm+)[,.]? )*"
    r"(?:let me (?!know)|let's (?:see|think|look|start|begin|break|analy[sz]e|describe|tackle|check|draft|craft)"
    r"|(?:i|we)(?: really| also)? (?:need|should|must|have to|want to) (?!not\b|decline|refuse)"
    r"|i(?:'ll| will) (?:start|begin|look|need|describe|mention|write)|(?:i am|i'm|we are|we're) (?:being )?asked"
    r"|the user(?:'s request| (?:wants|asks|asked|is asking|has asked|needs|provided|has provided|requested))"
    r" (?:me|for|a|an|us|to describe|\w+ (?:frames|images))\b"
    r"|(?:the|my) (?:task|prompt|instruction|request) (?:is to|says|asks))",
    r"(?:hmm+|wait)[,.]|(?:okay|ok|alright),? so\b",
    r"(?:thinking(?: process)?|thought(?:s| process)?|reasoning|analysis|step 1):",
    r"(?:好的?|嗯|首先)?[,，]?(?:我(?:现在)?需要|用户(?:要求|想|让|希望|需要)|让我)",
)

# What a model says to the user before a caption. The caption may follow in the same sentence.
PREAMBLE = _any_of(
    r"(?:sure(?: thing)?|certainly|of course|absolutely|okay|ok|alright|got it|no problem)(?:[,.!:]+\s*|\s+[-—]\s+|$)",
    r"(?:i'd be |i would be |i'm )?(?:happy|glad) to (?:help|describe)[^.!:]*[.!:]\s*",
    r"(?:here(?:'s| is| are)|below is) [^.:]{0,60}\b(?:description|caption|paragraph|summary|see|breakdown)s?\b"
    r"[^.:]{0,80}(?:[.:]\s*|$)",
    r"here you go[.!:]\s*",
    rf"(?:(?:{_MEDIA}|scene|detailed|short) )?(?:caption|description|answer|response|assistant|output)\s*:\s*",
    rf"based on (?:the|these|this) (?:\w+ )?{_MEDIA}(?: provided| you \w+)?,\s*",
    rf"in {_THIS_CLIP},\s+|(?:in )?{_THIS_CLIP} (?:shows|depicts|features)\s+",
    r"(?:the|these) (?:frames|images) (?:show|depict)\s+",
    r"i (?:can )?see (?=an? |two |three |several )",
    r"(?:好的|当然(?:可以)?)[,，。!！]|(?:以下|下面)是[^:：。]{0,30}[:：]",
)

# What a model says to the user after a caption.
CLOSING = _any_of(
    r"(?:please )?let me know\b|(?:i )?hope (?:this|that)\b|feel free to\b|would you like\b|do you want me\b",
    r"is there anything else\b|if you(?:'d| would)? (?:like|need|want|have any)\b",
    r"\(?(?:note|word count):|如果(?:你|您)(?:还)?(?:需要|有)|希望(?:这|以上)",
)

TOKENS_FOR_REASONING = 2048  # added to the token limit when a cut reply is requested again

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

# Closing tags, their opening tags, and known special tokens. Other tags stay: they may be trigger words, as <sks> is.
_MARKUP_TAG = re.compile(
    r"</\w+>|<(\w+)>(?=.*</\1>)|<(?:answer|caption|p|br ?/?|s|eos|pad|unk|\w+_of_\w+)>", re.IGNORECASE | re.DOTALL
)
_SENTENCE_END = r"""[.!?]["'”’)]*(?=\s|$)|[。！？।؟][”」]?"""
_SENTENCE = re.compile(rf".+?(?:{_SENTENCE_END}|$)\s*")
_WHOLE_SENTENCES = re.compile(rf".*(?:{_SENTENCE_END})")
_QUOTATION = re.compile(r""""[^"]*"|“[^”]*”|«[^»]*»|「[^」]*」|(?<!\w)['‘].*?['’](?!\w)""")
_REPEATED_WORDS = re.compile(r"\b((?:\w+ ){1,8}?)\1{3,}")
_REPEATED_CHARACTERS = re.compile(r"(\D{1,20}?)\1{7,}")
_MIN_ECHO_SIMILARITY = 0.85


@dataclass(frozen=True)
class Reply:
    """What a model has answered, apart from any reasoning that its server gives in a field of its own."""

    text: str
    is_cut: bool = False  # whether the token limit cut the reply short
    is_filtered: bool = False  # whether the server's content filter cut or withheld the reply
    refusal: str = ""  # from the server's own field for a refusal
    marks_reasoning: bool = False  # whether this model always opens its reasoning with a tag


class UnfinishedReplyError(WorkError):
    """The reply ends before its caption. Unlike a refusal, this is caused by the settings or by the server."""


def ask_for_caption(ask: Callable[[int], Reply], instruction: str, tokens: int) -> str:
    """Get a caption from `ask`, which queries the model with a token limit.

    A reply that hit the limit may be unmarked reasoning, so the model is asked again with a higher limit. If the longer
    reply's caption starts with the shorter one's, the shorter was a real caption, and is returned.
    """
    reply = ask(tokens)
    if not reply.is_cut:
        return caption_in(reply, instruction)
    short_caption = ""
    with suppress(UnfinishedReplyError):
        short_caption = caption_in(reply, instruction)
    if short_caption and reply.marks_reasoning:
        return short_caption
    caption = caption_in(ask(tokens + TOKENS_FOR_REASONING), instruction)
    return short_caption if short_caption and caption.startswith(short_caption) else caption


def caption_in(reply: Reply, instruction: str = "") -> str:
    """Return the caption as one plain paragraph. Raises `RejectedError` or `UnfinishedReplyError` if there is none."""
    if reply.refusal:
        raise _no_caption_error("The captioner declined", reply.refusal)
    if reply.is_filtered:
        raise _no_caption_error("The server's content filter stopped the captioner", reply.text)
    answer = _without_markup(_without_reasoning(reply.text))
    sentences = _without_opening(_split_sentences(answer), instruction)
    if not any(character.isalnum() for character in "".join(sentences)):
        if answer and not reply.is_cut:
            raise _no_caption_error("The captioner described nothing", answer)
        raise _unfinished_error("The captioner gave an empty answer, or only its reasoning.")
    if any(_begins_with(REASONING, sentence) for sentence in sentences):
        if reply.is_cut:
            raise _unfinished_error("The captioner was still reasoning when it reached its limit of tokens.")
        raise _no_caption_error("The captioner gave its reasoning in place of a caption", answer)
    if _begins_with(REFUSAL, sentences[0]):
        raise _no_caption_error("The captioner declined", answer)
    caption = "".join(sentence for sentence in sentences if not _addresses_user(sentence)).strip()
    if not caption:
        raise _no_caption_error("The captioner described nothing", answer)
    if _repeats_itself(caption):
        raise _no_caption_error("The captioner repeated itself", caption)
    if not reply.is_cut:
        return caption
    if whole := _WHOLE_SENTENCES.match(caption):
        return whole[0]
    raise _unfinished_error("The captioner reached its limit of tokens within its first sentence.")


def caption_or_none(text: str, instruction: str = "") -> str | None:
    """Return the caption in a model's stored text, or None if it holds none."""
    try:
        return caption_in(Reply(text), instruction)
    except (RejectedError, UnfinishedReplyError):
        return None


def ends_within_a_sentence(text: str) -> bool:
    """Tell whether the text starts with a capital letter but lacks a sentence's closing punctuation."""
    return text[:1].isupper() and not _WHOLE_SENTENCES.fullmatch(text)


def _no_caption_error(cause: str, text: str) -> RejectedError:
    shown = " ".join(text.split())[:80]
    remedy = "Write its caption in the table, or change --captioner or --caption-instruction."
    return RejectedError(Reason.NO_CAPTION, f'{cause}: "{shown}". {remedy}')


def _unfinished_error(cause: str) -> UnfinishedReplyError:
    return UnfinishedReplyError(f"{cause} Raise --caption-tokens, or change --caption-instruction.")


def _without_reasoning(text: str) -> str:
    """Remove reasoning. Its opening tag may be in the chat template, and the token limit may cut its closing tag."""
    *earlier, last = REASONING_END.split(text)
    if earlier and not last.strip() and REASONING_START.search(earlier[-1]):
        last = earlier[-1]  # the reasoning follows the answer
    return REASONING_START.split(last)[0]


def _without_markup(text: str) -> str:
    """Strip JSON, Markdown, HTML and a model's special tokens, and join the remaining words into one line."""
    text = re.sub(r"```(?:json|text|markdown|plaintext)?|<\|[^<>]*\|>", " ", text)
    text = _MARKUP_TAG.sub(" ", text).strip()
    if re.match(r'\[?\s*\{\s*"|\[\s*"', text):
        text = _text_of_json(text)
    text = re.sub(r"(?m)^\s*(?:#+ [^\n.]*|\*\*[^\n*.]*\*\*:?|[-*_=]{3,}) *\n", "", text)  # headings and rules
    text = re.sub(r"(?m)^\s*(?:#+|[-*•>]|\d\.) +", "", text)
    text = re.sub(r"(?<!\S)- (?=\*\*)", "", text)  # a list whose lines have been joined
    text = re.sub(r"(?<![\w*])(\*{1,3}|__|`)(?=\S)(.+?)(?<=\S)\1(?![\w*])", r"\2", text)
    return _strip_quotes(" ".join(text.replace("**", "").split()))


def _text_of_json(text: str) -> str:
    """Return the caption field of a JSON reply, or "" for invalid JSON or an error. Other JSON is returned whole."""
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


def _strip_quotes(text: str) -> str:
    return text[1:-1].strip() if _QUOTATION.fullmatch(text) and not _QUOTATION.search(text[1:-1]) else text


def _split_sentences(text: str) -> list[str]:
    """Split a line into sentences, each with the space after it. No sentence ends within a quotation."""
    # Overwrite each quotation with x, but for its last two characters, whose full stop may end the outer sentence.
    masked = _QUOTATION.sub(lambda quotation: "x" * (len(quotation[0]) - 2) + quotation[0][-2:], text)
    return [text[match.start() : match.end()] for match in _SENTENCE.finditer(masked)]


def _without_opening(sentences: list[str], instruction: str) -> list[str]:
    """Remove what comes before the description: an echo of the instruction, and words such as "Sure! Here it is:"."""
    instruction_words = [_words(sentence) for sentence in _split_sentences(" ".join(instruction.split()))]
    while sentences:
        if _is_echo(sentences[0], instruction_words):
            sentences = sentences[1:]
        elif preamble := PREAMBLE.match(sentences[0].replace("’", "'")):
            text = _strip_quotes("".join(sentences)[preamble.end() :].strip())
            sentences = _split_sentences(text[:1].upper() + text[1:])
        else:
            break
    return sentences


def _is_echo(sentence: str, instruction_words: list[list[str]]) -> bool:
    words = _words(sentence.removeprefix("User:"))
    return any(
        SequenceMatcher(None, words, expected).ratio() >= _MIN_ECHO_SIMILARITY
        or (len(words) >= 4 and words == expected[: len(words)])
        for expected in instruction_words
    )


def _addresses_user(sentence: str) -> bool:
    return _begins_with(CLOSING, sentence) or _begins_with(REFUSAL, sentence)


def _begins_with(phrases: re.Pattern[str], sentence: str) -> bool:
    """Match the start of a sentence, ignoring quotations: the words on a sign are not the model's own."""
    unquoted = _QUOTATION.sub("it", sentence.replace("’", "'")).strip()
    return phrases.match(unquoted) is not None


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def _repeats_itself(caption: str) -> bool:
    unquoted = _QUOTATION.sub(lambda quotation: str(quotation.start()), caption)  # quotations may repeat, so mask them
    words = _words(unquoted)
    triples = list(zip(words, words[1:], words[2:], strict=False))
    if len(triples) >= 10 and len(set(triples)) < len(triples) / 2:
        return True
    return bool(_REPEATED_WORDS.search(" ".join(words) + " ") or _REPEATED_CHARACTERS.search(unquoted))
