"""A recommender, as an example of a project with a src layout and a dependency of its own."""
