"""Models x modes x batch sizes: predict the memory of every point, and run those that fit."""
