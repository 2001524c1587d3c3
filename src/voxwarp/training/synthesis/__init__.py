"""Training images synthesised from label maps."""
