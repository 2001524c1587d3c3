"""The pipeline from two images to a `Registration`, and the result directory."""
