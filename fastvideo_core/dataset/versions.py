"""Earlier versions of a dataset: reading one, and what they prove about the files that the newest does not list."""

from collections.abc import Iterable

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.manifest import Manifest, read_version
from fastvideo_core.errors import RequestError
from fastvideo_core.files.storage import Storage


def readable_version(storage: Storage, version: int) -> Manifest:
    """That version's manifest, if all of its files are still there."""
    if (manifest := read_version(storage, version)) is None:
        raise RequestError(
            f"Version {version} of {storage.root} does not exist, or its manifest is damaged. `fvflow status` shows "
            "the newest version."
        )
    sizes = paths.data_sizes(storage)
    # A file that moves between two listings is in neither.
    unlisted = (file for file in manifest.files if file not in sizes)
    if gone := [file for file in unlisted if not any(map(storage.size, paths.places(file)))]:
        raise RequestError(
            f"Version {version} of {storage.root} has lost {len(gone)} of its {len(manifest.files)} files, such as "
            f"{paths.live(gone[0])}: they were deleted, or `fvflow gc` removed them after an update. "
            "`fvflow status` shows the newest version."
        )
    return manifest


def superseded(storage: Storage, manifest: Manifest, names: Iterable[str]) -> set[str]:
    """Those of these data files, notes and staged parts that `manifest` is known to have replaced.

    It takes a readable record: a version that it descends from needed the file, or a commit gave the file up.
    """
    unneeded = set(names) - manifest.needs
    unexplained = unneeded - set(manifest.leftovers)
    for version in paths.numbers(storage, paths.MANIFESTS) if unexplained else ():
        if unexplained and version < manifest.origin and (earlier := read_version(storage, version)):
            unexplained -= earlier.needs.union(earlier.leftovers)
    return unneeded - unexplained
