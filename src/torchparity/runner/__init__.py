"""Workers, shards and resume. Nothing here imports torch or knows what a case computes."""
