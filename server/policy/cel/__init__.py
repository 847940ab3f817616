"""CEL on Google's runtime. Importing it needs the libraries of the `rules` extra."""
