"""Verdicts, buckets, what is reusable, and the shard plan."""
