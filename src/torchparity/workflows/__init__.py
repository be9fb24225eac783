"""What users ask for. Each workflow plans its cases and calls the core."""
