"""What `torchparity init` writes into another repository."""
