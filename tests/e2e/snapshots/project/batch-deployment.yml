name: ridge
endpoint_name: nightly
type: model
model: {path: table}
environment: azureml:training@latest
code_configuration: {code: src, scoring_script: main.py}
compute: azureml:pool
settings: {mini_batch_size: 4, output_file_name: predictions.csv}
