"""All that is particular to the transformers library and its hub."""
