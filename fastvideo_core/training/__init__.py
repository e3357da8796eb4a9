"""Training: `run.py` is one rank from its checks to its export, and `methods/` has what it can train for."""
