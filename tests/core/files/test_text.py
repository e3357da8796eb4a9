"""Bytes to text. A caption that came out differently would get another content key, and be encoded again."""

import hashlib
import json
import random

import pytest

from fastvideo_core.errors import RequestError
from fastvideo_core.files.text import decode_text

WESTERN = "a red ball it's “slow” – dog’s … 20° €5 café à Noël l'œuvre Mädchen Straße Öl niño ¿qué? São".split()
OTHER = "кошка спит я 小猫 在 睡觉 猫が 寝る żółty kočka 🐈".split()
UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-32")
RELEASED_DIGESTS = {
    "utf-8": "8d60a3f7e39a",
    "utf-8-sig": "2ee6a5bf0b40",
    "utf-16": "8e15834e0dbd",
    "utf-32": "f1877f0b7a65",
    "utf-16-le": "bf4bc31a5c4d",
    "utf-16-be": "aede20a42952",
    "cp1252": "1e7a5e026172",
    "cp1251": "0e48b6fbe437",
    "gbk": "57c0d562c81a",
    "shift_jis": "23e2c9224e8a",
    "mac_roman": "2a291475404e",
    "mixed": "6882a87cff62",
    "padded": "5972cb40f886",
}


def corpus(form):
    """Short captions and small tables, as (text, bytes)."""
    draw = random.Random(form)

    def text(words):
        lines = [" ".join(draw.choices(words, k=draw.choice([1, 2, 5, 20]))) for _ in range(draw.choice([1, 1, 10]))]
        return lines[0] if len(lines) == 1 else "path,caption\r\n" + "".join(f"a.mp4,{line}\r\n" for line in lines)

    for _ in range(500):
        western, any_script = text(WESTERN), text(draw.choice([WESTERN, OTHER, WESTERN + OTHER]))
        if form == "mixed":
            yield (
                f"{any_script}\n{western}",
                f"{any_script}\n".encode(draw.choice(UNICODE[:2])) + western.encode("cp1252"),
            )
        elif form == "padded":
            yield any_script, any_script.encode() + draw.choice([b"\0", b"\0" * 8, b"\x1a"])
        else:
            chosen = western if form == "cp1252" else any_script
            yield chosen, chosen.encode(form, "ignore")


def outcome(data):
    try:
        return decode_text(data, "a.txt")
    except RequestError as error:
        return ["refused", str(error)]


@pytest.mark.parametrize("form", [*UNICODE, "cp1252", "mixed"])
def test_text_comes_back_as_it_was_written(form):
    assert [text for text, data in corpus(form) if outcome(data) != text.replace("\r\n", "\n")] == []


def test_every_text_and_every_refusal_is_that_of_the_first_release():
    """The digests are of what the first release gave for the same bytes."""
    found = {form: json.dumps([outcome(data) for _, data in corpus(form)]).encode() for form in RELEASED_DIGESTS}
    assert {form: hashlib.sha256(each).hexdigest()[:12] for form, each in found.items()} == RELEASED_DIGESTS


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"caf\xc3\xa9\nna\xefve", "café\nnaïve"),
        (b"\xef\xbb\xbfcaf\xc3\xa9\r\n\x93so\x94\r", "café\n“so”\n"),
        (b"t\x00h\x00e\x00\n\x00", "the\n"),
        (b"\x1c\x20s\x00o\x00\x1d\x20", "“so”"),
        (b"\xfe\xff\x20\x26", "…"),
        (b"the \xd6l", "the Öl"),
        (b"a red ball\x00\x00\x00", "a red ball"),
        (b"\xef\xbb\xbfone\n\xef\xbb\xbftwo\x1a", "one\ntwo"),
    ],
)
def test_short_joined_and_padded_files_are_read(data, text):
    assert decode_text(data, "a.txt") == text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"one\n\xea\xee\xf8\xea\xe0", "line 2 is not UTF-8, UTF-16 or Windows-1252"),
        (b"a caf\x8e", "--charset"),
        (b"\xff\xfea\x00b", "starts as utf-16 but is cut short"),
        (b"\x00\x00\x00\x18ftypmp42\x00\x00\x01", "is not text"),
    ],
)
def test_what_could_only_be_guessed_is_refused(data, message):
    with pytest.raises(RequestError, match=message):
        decode_text(data, "a.txt")
