"""Finding wrong labels, and selecting the rows to label next."""
