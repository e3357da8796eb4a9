"""`fvflow generate`: videos from prompts, with any LoRAs."""
