"""The fitted model and its stored form."""
