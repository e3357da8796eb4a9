"""The nightly regression: what a run leaves as evidence, its baselines and history, and the comparison."""
