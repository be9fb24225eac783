"""What ``finetune`` and ``amp`` share."""
