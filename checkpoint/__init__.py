"""A model's files, without torch: finding them, their formats, and what each family's config means."""
