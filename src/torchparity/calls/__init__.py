"""Making a sequence of calls from a known state, watching it, and saving it."""
