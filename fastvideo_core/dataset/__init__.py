"""A stored dataset: its rows, its manifests, and reading it for training."""
