"""Vision towers, which turn a crop's pixels into the vectors that stand in a prompt for it."""
