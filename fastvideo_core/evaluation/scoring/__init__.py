"""`fvflow evaluate`: scores sets of videos, or models, and says which of them differ beyond chance."""
