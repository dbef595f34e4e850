"""The ops that models are written against, and the backends that run them."""
