"""Where more than one answer is right: ties in an order, at a threshold or in rounding."""
