"""Random programs: their operators, and how they are made, run and edited."""
