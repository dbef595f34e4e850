"""The bookkeeping of the KV cache and the prefix cache. The scheduler sees only `CacheManager`."""
