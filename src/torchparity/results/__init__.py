"""The result record, its store, expectations and the gate. Nothing here imports torch."""
