"""Reading the user's real data, and making batches of it."""
