"""The core: it runs each probe's calls on a back end, and turns the comparisons' conclusions into a status."""
