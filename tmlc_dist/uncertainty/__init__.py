"""Calibration, novelty detection, abstention thresholds and candidate sets."""
