"""LoRAs of any trainer: finding their files, reading their tensors, and applying them to a network."""
