"""Finding executors, staying linked to them, and choosing among them."""
