"""torch.compile, torch.export and AOTInductor."""
