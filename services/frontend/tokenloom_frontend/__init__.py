"""The text half of Tokenloom: the public gRPC API, tokenizers, chat templates and response assembly."""
