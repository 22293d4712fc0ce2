"""Tensor parallelism: rank 0 serves, and every rank runs each plan on its own shard."""
