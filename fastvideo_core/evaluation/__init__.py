"""Generating videos, scoring them and gating on the score."""
