"""What all model families share: the `Family` seam, a pinned `Model`, its files, and the races between variants."""
