"""What tasks run on: Prefect's server, Ray and its actors, and torchrun."""
