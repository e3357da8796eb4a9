"""Tables that list clips or prompts: their formats, their columns and their rows."""
