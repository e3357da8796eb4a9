"""From the files that a user brings to samples, with a verdict on each one that is left out."""
