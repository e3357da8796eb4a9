"""Which caption files belong to which clip of a folder tree."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from fastvideo_core.files.folder import loose
from fastvideo_core.inputs.entry import CAPTION_SUFFIXES, is_media, may_be_media, suffix_of

_CAPTION_FOLDERS = "captions caption metas meta texts text txt prompts prompt labels annotations".split()
_CAPTION_FIELD = re.compile(r"[a-z_-]*(caption|cap|text|txt|prompt|meta|info)[a-z_-]*")
_MAIN = ("videos", "video", "clips", "clip", "rgb", "images", "image", "img")  # of folders or fields, beside masks


def caption_files(names: Collection[str], suffixes: Sequence[str] = CAPTION_SUFFIXES) -> dict[str, list[str]]:
    """Map each clip to its caption files, the likeliest first.

    A file of an unknown suffix counts as a clip if it has a caption that no other clip has.
    """
    by_stem = defaultdict[str, list[str]](list)
    captions = [name for name in names if name.lower().endswith(tuple(suffixes))]
    for suffix in suffixes:
        for name in captions:
            if name.lower().endswith(suffix):
                by_stem[loose(name[: -len(suffix)])].append(name)
    clips = {name: _beside(name, by_stem, suffixes) for name in names if is_media(name)}
    taken = {caption for own in clips.values() for caption in own}
    if free := [name for name in captions if name not in taken]:
        for name in filter(may_be_media, names):
            if name not in clips and (own := _beside(name, by_stem, suffixes)) and taken.isdisjoint(own):
                clips[name] = own
        unsure = [name for name, own in clips.items() if all(suffix_of(each) == ".json" for each in own)]
        for clip, more in (*_in_sister_folders(unsure, free), *_by_dotted_key(unsure, free)):
            clips[clip] = clips[clip] + more
    return clips


def _beside(clip: str, by_stem: Mapping[str, list[str]], suffixes: Sequence[str]) -> list[str]:
    """Find `a.mp4.txt`, `a.txt`, and `a.txt.txt`, which Notepad makes when Windows hides extensions."""
    whole = loose(clip)
    stem = whole.rpartition(".")[0]
    found = [name for base in (whole, stem, f"{stem}.txt", f"{stem}.json") for name in by_stem.get(base, ())]
    if len(found) > 1:
        exact = posixpath.splitext(clip)[0]

        def rank(name: str) -> tuple[int, int, bool]:
            at, suffix = next(pair for pair in enumerate(suffixes) if name.lower().endswith(pair[1]))
            base = loose(name[: -len(suffix)])
            return at, (whole, stem, base).index(base), not name.startswith(exact)

        found.sort(key=rank)
    return found


def _in_sister_folders(clips: Iterable[str], captions: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
    """Pair videos/a.mp4, or a.mp4, with metas/a.txt."""
    by_key = defaultdict[str, list[tuple[int, str]]](list)
    for name in captions:
        for folder, key in _without_one_folder(name):
            if folder in _CAPTION_FOLDERS:
                by_key[key].append((_CAPTION_FOLDERS.index(folder), name))
    claims = defaultdict[str, dict[str, str]](dict)
    for clip in clips if by_key else ():
        for folder, key in (("videos", loose(posixpath.splitext(clip)[0])), *_without_one_folder(clip)):
            if key in by_key:
                claims[key][clip] = folder
                break
    for key, rivals in claims.items():
        yield from ((clip, [name for _, name in sorted(by_key[key])]) for clip in _main_ones(rivals))


def _by_dotted_key(clips: Iterable[str], captions: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
    """Pair 001.video.mp4 with 001.caption.txt, as WebDataset does, whose keys end at the first dot."""
    by_key = defaultdict[str, list[str]](list)
    for name in captions:
        key, field = _key_and_field(name)
        if not field or _CAPTION_FIELD.fullmatch(field):
            by_key[key].append(name)
    claims = defaultdict[str, dict[str, str]](dict)
    for clip in clips if by_key else ():
        key, field = _key_and_field(clip)
        if key in by_key and (not field or field[0].isalpha()):
            claims[key][clip] = field or "video"
    for key, rivals in claims.items():
        yield from ((clip, by_key[key]) for clip in _main_ones(rivals))


def _main_ones(rivals: Mapping[str, str]) -> list[str]:
    """Of clips that lay claim to one caption, each with its folder or field, leave out depth maps and masks."""
    return list(rivals) if len(set(rivals.values())) == 1 else [clip for clip, kind in rivals.items() if kind in _MAIN]


def _without_one_folder(name: str) -> Iterator[tuple[str, str]]:
    parts = loose(posixpath.splitext(name)[0]).split("/")
    return ((parts[at], "/".join(parts[:at] + parts[at + 1 :])) for at in reversed(range(len(parts) - 1)))


def _key_and_field(name: str) -> tuple[str, str]:
    folder, base = posixpath.split(loose(posixpath.splitext(name)[0]))
    key, _, field = base.partition(".")
    return f"{folder}/{key}", field
