"""The training methods. Each module is a value of `--objective`, and its `METHOD` declares it without torch."""
