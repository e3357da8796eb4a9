"""Models: the `Family` interface, downloading and loading weights, LoRAs, exports, and choosing fast kernels."""
