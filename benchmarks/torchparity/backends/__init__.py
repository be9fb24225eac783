"""How it runs: one module for each kind of back end. Only `spec` loads without torch."""
