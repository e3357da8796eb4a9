"""Fitting a whole job to a folder and a machine: a first config, and the hours that one takes."""
