"""A list of paths and a list of captions, in which line n of one belongs to line n of the other."""

from fastvideo_core.errors import RequestError
from fastvideo_core.inputs.entry import Layout, LayoutInput, PathAndCaptions

_CAPTION_LISTS = ("prompt.txt", "prompts.txt", "captions.txt")


def _read(source: LayoutInput) -> list[PathAndCaptions] | None:
    if not (listing := source.named("videos.txt", "images.txt")):
        return None
    if not (beside := listing.sibling(_CAPTION_LISTS)):
        raise RequestError(f"{listing.name} has no list of captions. Put one of {', '.join(_CAPTION_LISTS)} beside it.")
    paths, captions = (source.text(each.name).rstrip().split("\n") for each in (listing, beside))
    if len(paths) != len(captions):
        paths, captions = ([line for line in lines if line.strip()] for lines in (paths, captions))
    if len(paths) != len(captions):
        raise RequestError(
            f"{listing.name} has {len(paths)} lines and {beside.name} has {len(captions)}, so captions would "
            "land on the wrong clips. Give each clip exactly one line in both."
        )
    return [(path, caption) for path, caption in zip(paths, captions, strict=True) if (path + caption).strip()]


LAYOUT = Layout(_read, order=30)
