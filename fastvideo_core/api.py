"""The stages as Python functions. Each runs in the caller's process what its command runs on Ray."""
