"""Training through hlopass from JAX. Its public names are in `hlopass` itself."""
