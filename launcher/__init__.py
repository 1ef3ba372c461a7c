"""Starting the processes, watching them, and serving HTTP."""
