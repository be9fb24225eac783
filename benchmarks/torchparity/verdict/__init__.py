"""Is it right: the reference, its tolerance, and the comparison."""
