"""`check` and `bench`: a model, or an operator, against its eager self."""
