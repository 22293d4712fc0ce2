"""What the services and the command share. Not public, and not part of the client-only distribution."""
