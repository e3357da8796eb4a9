"""What a run stores: checkpoints, resuming from them, and exports."""
