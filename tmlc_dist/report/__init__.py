"""Self-contained HTML reports and publication tables, built from stored metrics and never from a model."""
