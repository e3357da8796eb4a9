"""The parts that ship with fvflow, one in each file. The driver imports them, so they import torch only to compute."""
