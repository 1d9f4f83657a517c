"""The parts of a sweep: its search space, the order of its trials, and one trial."""
