"""Datasets, samplers and batches for training."""
