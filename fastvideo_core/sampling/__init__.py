"""Generating videos from a model: noise schedules, solvers, samplers, and the store of videos and their metrics."""
