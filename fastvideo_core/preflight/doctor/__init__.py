"""Whether a real run will work on this machine, and how fast."""
