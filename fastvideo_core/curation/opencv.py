"""OpenCV is an extra. Only `scanner` imports it, and only a worker that scans imports that."""

from fastvideo_core.config.extras import require_extra


def require_opencv() -> None:
    require_extra("cv2", "curation", "Curating footage")
