"""The dependencies that only some features need, and that pip installs as extras."""

from importlib.util import find_spec

from fastvideo_core.errors import RequestError

_PACKAGES = {"cv2": "opencv-python-headless"}  # where pip's name is not the module's


def require_extra(module: str, extra: str, purpose: str) -> None:
    """Refuse `purpose`, which begins the message, if a top-level module is not installed. It imports nothing."""
    if find_spec(module) is None:
        raise RequestError(
            f"{purpose} needs {_PACKAGES.get(module, module)}, which is not installed. On every node, run: "
            f"pip install 'fastvideo-flows[{extra}]'"
        )
