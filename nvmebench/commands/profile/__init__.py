"""`profile`: a few steps of the user's own command, watched from inside its processes."""
