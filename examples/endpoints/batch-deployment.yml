$schema: https://azuremlschemas.azureedge.net/latest/modelBatchDeployment.schema.json
name: ridge
endpoint_name: diabetes-batch
type: model
model: azureml:diabetes-ridge@latest
environment: azureml:diabetes-serving@latest
code_configuration:
  code: src
  scoring_script: score_batch.py
compute: azureml:cpu-cluster
settings:
  mini_batch_size: 1
  output_file_name: predictions.csv
