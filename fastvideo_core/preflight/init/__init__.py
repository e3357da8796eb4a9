"""`fvflow init`, which writes a first config for a folder of clips. It starts in `config`."""
