"""Models: what a `Family` provides, pinning and loading weights, LoRAs, exports, and the choice of fast variants."""
