"""Random programs: making them, checking them on a back end, and shrinking those that fail."""
