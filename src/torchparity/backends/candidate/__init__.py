"""A second implementation of the model, as a back end."""
