$schema: https://azuremlschemas.azureedge.net/latest/environment.schema.json
name: diabetes-serving
description: One environment trains and scores, so a model is loaded by the versions that saved it.
conda_file:
  channels:
    - conda-forge
  dependencies:
    - python=3.11
    - pip
    - pip:
        - azureml-inference-server-http>=1.4,<2
        - matplotlib>=3.8,<4
        - mlflow-skinny>=2.22,<4
        - scikit-learn>=1.5,<2
