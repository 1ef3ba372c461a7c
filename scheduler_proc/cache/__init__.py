"""The bookkeeping of the workers' memory. The scheduler handles only numbers, and the tensors are in the workers.

`cache` has the interface that each kind of memory implements, and `radix_tree` the prefixes that requests share.
"""
