"""How a model pools: what its files say of that, and the head that follows the pooling."""
