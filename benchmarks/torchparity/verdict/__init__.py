"""Is it right: the reference, its noise, and the inputs that probe it."""
