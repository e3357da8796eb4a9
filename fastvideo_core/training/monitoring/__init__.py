"""Watching a run: metrics, throughput and validation videos."""
