"""The parts of a report that only some runs have."""
