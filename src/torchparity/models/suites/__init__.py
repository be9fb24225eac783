"""The suites of models and operators, and their catalogues."""
