"""Readers for the parts of a checkpoint's settings that all families spell alike."""
