"""One perceptron over all the views."""
