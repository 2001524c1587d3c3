"""Grids, images and transforms, in RAS millimetres. Throughout, `moved(x) = moving(T(x))`."""
