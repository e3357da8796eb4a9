"""`fvflow compare`: the snapshots of a run side by side, and which of them is best."""
