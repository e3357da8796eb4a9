"""Turns raw footage into a table of clips, with cuts, black bars, scores, duplicates and captions worked out."""
