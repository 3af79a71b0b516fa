"""`accelerate`: engines inside a whole program."""
