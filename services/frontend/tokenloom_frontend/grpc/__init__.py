"""The gRPC door: reads a request, calls the core, and writes the answer or the error."""
