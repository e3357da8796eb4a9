"""The stored format of a dataset: schemas, parquet files and manifests, and how to read, write and repair them."""
