"""What runs: targets, catalogues and inputs. The suites and `names` load without torch."""
