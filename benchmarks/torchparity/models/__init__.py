"""What runs: targets, catalogues and inputs. Only `names` and `catalogue` load without torch."""
