"""Judging a lossy model by metrics over real examples."""
