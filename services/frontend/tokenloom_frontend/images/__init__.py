"""From a chat's image files to the pixels that a vision tower takes, and the tokens that stand for them."""
