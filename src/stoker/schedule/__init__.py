"""Decides which tokens run next, and in which pages. It holds only integers, and no arrays."""
