from fastvideo_core.models.tiny.scenes import *  # noqa: F403  # moved
