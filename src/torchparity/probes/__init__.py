"""What a model is run on. Each probe proposes sequences of calls."""
