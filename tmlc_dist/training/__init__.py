"""The stages of a fit, the one epoch loop, its batches and its checkpoints."""
