"""Diffusers-format Wan models: where they are, their geometry, their encoders."""
