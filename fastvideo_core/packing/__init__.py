"""Packs samples of any size into token sequences of a fixed maximum length. Planning the packs imports no torch."""
