"""The package that Azure ML gives the entry script of a parallel step."""
