"""The step plan: recording a step's operations once, and running them on all threads in one compiled call."""
