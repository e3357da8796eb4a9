"""Model training. `run.py` takes one rank from its checks to its export, and `methods/` has the training methods."""
