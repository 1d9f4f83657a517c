"""File readers. Each converts one file to a `Table`, independently of the other files."""
