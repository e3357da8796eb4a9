"""Samples of any size in full packs. Planning sees only lengths, and imports no torch."""
