"""Probing, decoding, retiming, cropping and writing videos and images."""
