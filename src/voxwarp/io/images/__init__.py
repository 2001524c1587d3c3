"""Image formats, one module each. `dispatch` has the tables of readers and writers."""
