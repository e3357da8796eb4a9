from fastvideo_core.models.tiny.demo import *  # noqa: F403  # moved
