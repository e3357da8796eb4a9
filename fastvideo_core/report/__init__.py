"""Writes report.html, a self-contained page about a dataset, a training run, an evaluation or the nightly history."""
