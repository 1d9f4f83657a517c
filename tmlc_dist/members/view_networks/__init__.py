"""TMLC proper: one evidential network for each view."""
