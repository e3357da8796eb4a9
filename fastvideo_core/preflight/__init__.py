"""Checks and estimates that come before a long job: `fvflow doctor`, `calibrate`, `init` and the dry runs."""
