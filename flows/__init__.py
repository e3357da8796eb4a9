"""The Prefect flows, one module for each deployment, with their settings and the `fvflow` command line."""

import pkgutil

# Without this, installing fvflow would hide a project's own flows/ folder that has no __init__.py.
__path__ = pkgutil.extend_path(__path__, __name__)
