"""JSON Schemas: what they allow, and the part of that which a grammar can enforce."""
