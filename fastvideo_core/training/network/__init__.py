"""Building the network to train: sharding, LoRA, 8-bit weights, activation checkpointing and kernel selection."""
