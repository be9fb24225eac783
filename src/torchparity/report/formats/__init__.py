"""A report as HTML, Markdown, JUnit and GitHub's annotations."""
