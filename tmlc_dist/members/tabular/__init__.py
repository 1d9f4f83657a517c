"""Members that read the cleaned columns of all views, and are cross-validated on a bounded sample."""
