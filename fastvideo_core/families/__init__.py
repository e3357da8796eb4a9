"""One folder for each model family. Nothing else names a model's classes."""
