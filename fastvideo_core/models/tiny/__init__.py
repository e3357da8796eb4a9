"""The clips that the tiny models learn, and the released ones' weights, which stay here since exports link to them."""
