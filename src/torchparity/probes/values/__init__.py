"""Probes that give the model other values, in the shapes of its example."""
