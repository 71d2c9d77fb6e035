name: diabetes-sklearn
channels:
  - conda-forge
dependencies:
  - python>=3.10,<3.14
  - pip
  - pip:
      - matplotlib>=3.8,<4
      - mlflow-skinny>=2.22,<4
      - scikit-learn>=1.5,<2
