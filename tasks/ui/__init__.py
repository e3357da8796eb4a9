"""What a run shows: progress, and its page in Prefect."""
