"""From the input's entries to samples, with a verdict on each that is left out."""
