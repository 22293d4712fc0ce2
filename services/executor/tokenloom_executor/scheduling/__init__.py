"""Plans, steps and the scheduler. Imports no torch, so tests can run thousands of steps a second."""
