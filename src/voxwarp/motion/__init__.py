"""Motion correction of a series: one transform for each volume, estimated and applied in one streaming pass."""
