"""How fast and how large: timing, memory and statistics."""
