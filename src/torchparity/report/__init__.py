"""Results as people and CI systems read them. Nothing here imports torch."""
