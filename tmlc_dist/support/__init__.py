"""Utilities for all layers: storage, row stores, process groups, seeds and threads."""
