"""Measuring the solvers and encoders on a user's own model, and the hours that follow from that."""
