"""Files of prompts, for validation and generation."""
