"""``torchparity finetune``: seeded training with and without a compiler, and whether both learn the same."""
