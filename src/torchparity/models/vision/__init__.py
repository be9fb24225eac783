"""Image models from timm and torchvision."""
