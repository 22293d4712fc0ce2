"""The tiers below the pool: host memory, then a store that outlives the process.

They keep *records*, each of which is one block or one recurrent state. Every record passes through host
memory. The engine's thread does the bookkeeping and starts the copies, and other threads talk to the store.
Whatever is late, damaged or missing is a miss, and is computed again.
"""
