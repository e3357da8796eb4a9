"""What a run trains on: its datasets, the order of their samples, and reading them ahead."""
