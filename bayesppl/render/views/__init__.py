"""One module for each record type, which converts it to layout-independent blocks."""
