"""Scripts that tests run by path, in a process of their own. They import nothing from `support`."""
