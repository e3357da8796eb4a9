"""What a worker does: turn a shard's samples into its parquet file."""
