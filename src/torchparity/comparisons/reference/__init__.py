"""What eager answers, and the tolerance around that."""
