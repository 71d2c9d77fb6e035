$schema: https://azuremlschemas.azureedge.net/latest/commandComponent.schema.json
name: train_ridge
environment:
  conda_file: ../../diabetes/conda.yml
code: ../../diabetes/src
command: >-
  python train.py
  --data ${{inputs.table}}
  $[[--regularization-rate ${{inputs.regularization_rate}}]]
  --model-folder ${{outputs.model}}
inputs:
  table:
    type: uri_file
  regularization_rate:
    type: number
    min: 0
    optional: true
outputs:
  model:
    type: uri_folder
