"""The subcommands of `stoker`. `stoker.__main__` chooses among them."""
