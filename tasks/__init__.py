"""How flows get their work done: Prefect tasks, Ray actors and torchrun, and what a run shows while it goes on."""

import pkgutil

# Without this, installing fvflow would hide a project's own tasks/ folder that has no __init__.py.
__path__ = pkgutil.extend_path(__path__, __name__)
