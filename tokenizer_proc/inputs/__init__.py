"""Checking a call against the model, and turning it into token ids and a task for the scheduler."""
