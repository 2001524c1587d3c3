"""Processing of many images: batch registration, template construction and atlas propagation."""
