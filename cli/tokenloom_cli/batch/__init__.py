"""`tokenloom batch`: a file of OpenAI batch lines, run over gRPC."""
