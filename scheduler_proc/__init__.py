"""The scheduler process: what runs next, on which pages."""
