$schema: https://azuremlschemas.azureedge.net/latest/commandJob.schema.json
display_name: diabetes-ridge
experiment_name: diabetes
compute: azureml:cpu-cluster
environment: azureml:diabetes-sklearn@latest
code: src
command: >-
  python train.py
  --data ${{inputs.data}}
  --regularization-rate ${{inputs.regularization_rate}}
  --model-folder ${{outputs.model}}
inputs:
  data:
    type: uri_file
    path: azureml:diabetes@latest
  regularization_rate: 0.1
outputs:
  model:
    type: uri_folder
limits:
  timeout: 600
