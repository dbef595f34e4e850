"""The APIs that the server speaks. Each translates to and from `stoker.api.generate`."""
