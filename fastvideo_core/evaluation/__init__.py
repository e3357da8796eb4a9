"""The commands that generate and score videos: `generate`, `validate`, `compare`, `judge` and `nightly`."""
