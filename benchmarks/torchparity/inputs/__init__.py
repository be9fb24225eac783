"""What a model is run on, beyond its example: derived inputs and real data."""
