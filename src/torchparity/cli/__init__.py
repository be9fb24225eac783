"""One module for each command: parse, call, print. Heavy imports wait until a command runs."""
