"""Noise schedules, and the ODE solver that walks them."""
