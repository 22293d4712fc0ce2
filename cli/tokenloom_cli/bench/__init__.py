"""`tokenloom bench`. `load.run_load` is the load generator, and can be used without the command."""
