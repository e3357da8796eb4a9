"""The version of everything that a dataset stores."""

from fastvideo_core.errors import RequestError

FORMAT_VERSION = 1


def check_format_version(version: int, what: str) -> None:
    if version > FORMAT_VERSION:
        raise RequestError(
            f"{what} has format version {version}, and this fvflow knows up to {FORMAT_VERSION}. "
            "Upgrade fastvideo-flows."
        )
