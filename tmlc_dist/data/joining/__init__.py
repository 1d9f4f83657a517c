"""Combining tables and sources into one `Source`, and matching its views to those of a model."""
