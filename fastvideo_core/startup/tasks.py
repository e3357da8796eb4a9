"""What `import tasks` finds once this folder is first on the import path. It gives way to our package of that name."""

from fastvideo_core.startup import load_own_package

load_own_package(__name__)
