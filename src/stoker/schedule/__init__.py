"""Which tokens run next, and in which pages. Integers only, no arrays."""
