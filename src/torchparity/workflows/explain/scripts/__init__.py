"""Writing a failing part of a model as a script that stands alone."""
