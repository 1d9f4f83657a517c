"""From files to files: train, predict, evaluate, tune and reproduce."""
