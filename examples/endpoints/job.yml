$schema: https://azuremlschemas.azureedge.net/latest/commandJob.schema.json
display_name: diabetes-ridge
experiment_name: diabetes
compute: azureml:cpu-cluster
environment: azureml:diabetes-serving@latest
code: ../diabetes/src
command: python train.py --data ${{inputs.data}} --model-folder ${{outputs.model}}
inputs:
  data:
    type: uri_file
    path: ../diabetes/data/diabetes.csv
outputs:
  model:
    type: custom_model
    name: diabetes-ridge
