"""A worker's side of the disk cache: what names its files, their folder, and the threads that move them."""
