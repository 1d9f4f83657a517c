"""Linear heads in closed form, from a bounded sample of training rows, with their exact held-out scores."""
