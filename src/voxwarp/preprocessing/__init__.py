"""Intensity normalisation, masking and image pyramids."""
