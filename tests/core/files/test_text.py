"""Tests decoding text in many encodings and parsing lenient JSON, and the errors when that is impossible."""

import random

import pytest

from fastvideo_core.errors import RequestError
from fastvideo_core.files.text import decode_text, parse_json

WESTERN_WORDS = "a red ball it's “slow” – dog’s … 20° €5 café à Noël l'œuvre Mädchen Straße Öl niño ¿qué? São".split()
NON_WESTERN_WORDS = "кошка спит я 小猫 在 睡觉 猫が 寝る żółty kočka 🐈".split()
LEGACY_ENCODED = [
    ("小猫在睡觉", "gbk"),
    ("ohwx 女人在走路", "gbk"),
    ("猫が寝る", "shift_jis"),
    ("кот", "cp1251"),
    ("Кошка спит на диване", "cp1251"),
]


def captions_and_tables(words):
    """Yield 200 random captions and CSV tables made of the given words."""
    draw = random.Random(0)
    for _ in range(200):
        lines = [" ".join(draw.choices(words, k=draw.choice([1, 2, 5, 20]))) for _ in range(draw.choice([1, 1, 10]))]
        yield lines[0] if len(lines) == 1 else "path,caption\r\n" + "".join(f"a.mp4,{line}\r\n" for line in lines)


@pytest.mark.parametrize("charset", [None, "gbk"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_encodings_round_trip(encoding, charset):
    for text in captions_and_tables(WESTERN_WORDS + NON_WESTERN_WORDS):
        assert decode_text(text.encode(encoding), "a.txt", charset) == text.replace("\r\n", "\n")


@pytest.mark.parametrize("padding", [b"\0", b"\0" * 8, b"\x1a"])
def test_trailing_nul_and_eof_padding_is_removed(padding):
    for text in captions_and_tables(WESTERN_WORDS + NON_WESTERN_WORDS):
        assert decode_text(text.encode() + padding, "a.txt") == text.replace("\r\n", "\n")


def test_windows_1252_is_decoded_correctly_or_needs_an_explicit_charset():
    for text in captions_and_tables(WESTERN_WORDS):
        data = text.encode("cp1252")
        try:
            read = decode_text(data, "a.txt")
        except RequestError:
            read = decode_text(data, "a.txt", "cp1252")
        assert read == text.replace("\r\n", "\n")


@pytest.mark.parametrize("text", ["a café", "the Öl", "it’s “slow”", "20° outside", "a red ball…", "el niño corre"])
def test_short_windows_1252_caption_is_decoded_with_a_warning(text):
    warnings = []
    assert decode_text(text.encode("cp1252"), "a.txt", on_guess=warnings.append) == text
    assert text in warnings[0]


@pytest.mark.parametrize(("text", "encoding"), LEGACY_ENCODED)
def test_other_legacy_encodings_are_rejected_without_a_charset(text, encoding):
    with pytest.raises(RequestError, match="--charset"):
        decode_text(text.encode(encoding), "a.txt")


@pytest.mark.parametrize(("text", "encoding"), [*LEGACY_ENCODED, ("a café", "mac_roman"), ("猫", "shift_jis")])
def test_explicit_charset_is_used(text, encoding):
    assert decode_text(text.encode(encoding), "a.txt", encoding) == text


@pytest.mark.parametrize(
    "data",
    [
        b"a caf\x8e",
        b"\x94L",
        b"\xef\xbb\xbfcaf\xc3\xa9\r\n\x93so\x94\r",
        b"caf\xc3\xa9\nna\xefve",
        b"one\n\xea\xee\xf8\xea\xe0",
    ],
)
def test_ambiguous_encoding_always_gives_a_warning_or_an_error(data):
    messages = []
    try:
        decode_text(data, "a.txt", on_guess=messages.append)
    except RequestError as error:
        messages.append(str(error))
    assert "--charset" in messages[0]


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"", ""),
        ("a red ball\n".encode("utf-16-le"), "a red ball\n"),
        (b"\xfe\xff\x20\x26", "…"),
        (b"\xef\xbb\xbfone\n\xef\xbb\xbftwo\x1a", "one\ntwo"),
    ],
)
def test_empty_short_and_concatenated_files_are_decoded(data, text):
    assert decode_text(data, "a.txt") == text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\xff\xfea\x00b", "truncated data"),
        (b"t\x00h\x00e\x00\n\x00", "UTF-16 without a byte order mark"),
        (b"\x00\x00\x00\x18ftypmp42\x00\x00\x01", "Save .* as UTF-8"),
    ],
)
def test_undecodable_file_is_rejected(data, message):
    with pytest.raises(RequestError, match=message):
        decode_text(data, "a.txt")


def test_json_may_have_comments_and_trailing_commas():
    assert parse_json('// clips\n{"a": ["http://b,]", 2,],}', "a.json") == {"a": ["http://b,]", 2]}


@pytest.mark.parametrize(
    ("text", "place"),
    [('{"é": 1,\n "é" 2}', "line 2, column 6"), ('["C:\\data"]', "line 1"), ('[{"a": "cut sh', "line 1")],
)
def test_json_error_gives_the_position(text, place):
    with pytest.raises(RequestError, match=place):
        parse_json(text, "a.json")
