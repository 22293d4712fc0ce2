"""Sessions: clients' own pages, and passes over them that share steps with all other work."""
