"""Reading and writing of files. LPS coordinates, intent codes and header repairs exist only in this package."""
