"""Reads a list of paths (videos.txt) and a list of captions (prompts.txt), whose lines correspond one to one."""

from fastvideo_core.errors import RequestError
from fastvideo_core.inputs.entry import Layout, LayoutInput, PathAndCaptions

_CAPTION_LISTS = ("prompt.txt", "prompts.txt", "captions.txt")


def _read(source: LayoutInput) -> list[PathAndCaptions] | None:
    if not (path_list := source.named("videos.txt", "images.txt")):
        return None
    if not (caption_list := path_list.sibling(_CAPTION_LISTS)):
        raise RequestError(
            f"{path_list.name} has no list of captions. Put one of {', '.join(_CAPTION_LISTS)} beside it."
        )
    paths, captions = (source.text(file.name).rstrip().split("\n") for file in (path_list, caption_list))
    if len(paths) != len(captions):  # try again without blank lines
        paths, captions = ([line for line in lines if line.strip()] for lines in (paths, captions))
    if len(paths) != len(captions):
        raise RequestError(
            f"{path_list.name} has {len(paths)} lines and {caption_list.name} has {len(captions)}, so captions would "
            "land on the wrong clips. Give each clip exactly one line in both."
        )
    return [(path, caption) for path, caption in zip(paths, captions, strict=True) if (path + caption).strip()]


LAYOUT = Layout(_read, order=30)
