"""The tiny models for tests and the demo. Their weights must stay in this folder, since exports link to them."""
