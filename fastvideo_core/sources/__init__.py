"""Dataset layouts, read as one stream of entries."""
