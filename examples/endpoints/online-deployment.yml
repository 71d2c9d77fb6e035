$schema: https://azuremlschemas.azureedge.net/latest/managedOnlineDeployment.schema.json
name: blue
endpoint_name: diabetes
model: azureml:diabetes-ridge@latest
environment: azureml:diabetes-serving@latest
code_configuration:
  code: src
  scoring_script: score_online.py
instance_type: Standard_D1_v2
instance_count: 1
