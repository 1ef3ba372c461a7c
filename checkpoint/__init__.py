"""A model's files, without torch. Start at `checkpoint`, and at `spec` for what comes out of it.

`formats/` knows how the files are laid out, and `families/` what a kind of model computes. `config/` reads the parts of
a config that the families share.
"""
