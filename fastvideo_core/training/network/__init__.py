"""Building a network to train: sharding, LoRA, 8-bit weights, recomputation and the race of variants."""
