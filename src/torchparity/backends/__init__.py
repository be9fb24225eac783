"""How a model runs: one module for each back end. A back end imports torch only inside its methods."""
