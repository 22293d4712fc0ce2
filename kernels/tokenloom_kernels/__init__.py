"""The operations that a model is built from, in three implementations: reference, cpu and cuda."""
