"""``Target.from_calls``: a target from the calls that a program makes to a module."""
