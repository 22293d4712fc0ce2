"""Which tokens a grammar allows next, worked out by llguidance from the frontend's table of pieces."""
