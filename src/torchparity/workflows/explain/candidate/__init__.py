"""``explain`` for a candidate, which is one fixed implementation and cannot be applied to a part of the model."""
