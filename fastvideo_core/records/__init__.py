"""Schemas, the tensor codec, and rows in parquet files."""
