"""Transform formats of other tools, one module each. `readers` and `writers` have the tables."""
