"""Inference of what the flags and the spec leave unspecified. Each one that could change the result adds a note."""
