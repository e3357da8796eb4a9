"""The tensors that a row can hold: how each is keyed, sized and computed."""
