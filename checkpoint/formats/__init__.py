"""One class for each format in which a model is stored. `format.py` has their interface."""
