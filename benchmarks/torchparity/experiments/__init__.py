"""Each experiment plans its cases without torch, and has a worker that runs them."""
