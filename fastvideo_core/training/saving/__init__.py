"""Saving a run: checkpoints, resuming from them, exports, and the disk space that they need."""
