"""The weights of the tiny models. They stay here, since exports link to them."""
