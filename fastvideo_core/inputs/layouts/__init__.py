"""The layouts in which a file lists the samples. Each module's `LAYOUT` is found by listing this folder."""
