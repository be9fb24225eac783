"""Finding a workaround for a fault whose cause is known, and checking it against the original model."""
