"""Gradient training: the epoch loop, its losses, optimizer, batches and checkpoints."""
