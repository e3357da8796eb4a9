"""report.html: one self-contained page about a dataset, a training run, a validation or the nightly history."""
