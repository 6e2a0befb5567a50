"""`apply`: write a result into a config."""
