"""The nightly regression test, which trains small models and compares the results with a stored baseline."""
