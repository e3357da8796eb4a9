"""Settings that keep our libraries from contacting anything that the user did not name."""

import os

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}

# Despite its name, on Linux too this binds Ray to 127.0.0.1. It would break a real cluster.
RAY_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def turn_off_telemetry() -> None:
    """Call this before importing Prefect, Ray or a Hugging Face library. A user's own values are kept."""
    for name, value in NO_TELEMETRY.items():
        os.environ.setdefault(name, value)
