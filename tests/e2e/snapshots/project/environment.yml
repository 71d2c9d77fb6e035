name: training
version: 1
image: localhost:1/python:3
conda_file:
  channels: [conda-forge]
  dependencies:
    - python=3.12
    - pip: [tool @ https://ada:hunter2@localhost:1/tool.whl]
