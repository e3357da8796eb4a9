"""The torchrun entry point and its parts."""
