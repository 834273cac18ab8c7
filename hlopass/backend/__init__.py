"""Everything that compiles or runs with XLA. Its public names are in `hlopass` itself."""
