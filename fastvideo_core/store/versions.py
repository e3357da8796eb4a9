"""Earlier versions of a dataset, which can be read for as long as their files exist."""

from fastvideo_core.errors import RequestError
from fastvideo_core.files.objects import Objects
from fastvideo_core.store import layout
from fastvideo_core.store.manifest import Manifest, read_version


def readable_version(objects: Objects, version: int) -> Manifest:
    """That version's manifest, if all of its files are still there."""
    if (manifest := read_version(objects, version)) is None:
        raise RequestError(
            f"Version {version} of {objects.root} does not exist, or its manifest is damaged. `fvflow status` shows "
            "the newest version."
        )
    sizes = layout.data_sizes(objects)
    # A file that moves between two listings is in neither.
    unlisted = (file for file in manifest.files if file not in sizes)
    if gone := [file for file in unlisted if not any(map(objects.size, layout.places(file)))]:
        raise RequestError(
            f"Version {version} of {objects.root} has lost {len(gone)} of its {len(manifest.files)} files, such as "
            f"{layout.live(gone[0])}: they were deleted, or `fvflow gc` removed them after an update. "
            "`fvflow status` shows the newest version."
        )
    return manifest
