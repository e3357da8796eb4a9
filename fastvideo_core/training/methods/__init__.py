"""The training methods. Each folder is a value of `--objective`, and its `METHOD` declares it without torch."""
