"""The public gRPC services, and what every call goes through."""
