version: v2
breaking:
  # Generated code counts too, since the Python package holds it.
  use: [FILE]
