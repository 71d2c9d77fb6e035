name: distributed
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch-cpu
