$schema: https://azuremlschemas.azureedge.net/latest/pipelineJob.schema.json
type: pipeline
display_name: diabetes-predictions
experiment_name: diabetes
settings:
  default_compute: azureml:cpu-cluster
inputs:
  patients:
    type: uri_file
    path: ../diabetes/data/diabetes.csv
  regularization_rate: 0.1
outputs:
  model:
    type: uri_folder
  predictions:
    type: uri_file
jobs:
  split:
    component: components/split.yml
    inputs:
      table: ${{parent.inputs.patients}}
  train:
    component: components/train.yml
    inputs:
      table: ${{parent.jobs.split.outputs.training}}
      regularization_rate: ${{parent.inputs.regularization_rate}}
    outputs:
      model: ${{parent.outputs.model}}
  predict:
    type: parallel
    inputs:
      patients: ${{parent.jobs.split.outputs.held_out}}
      model: ${{parent.jobs.train.outputs.model}}
    outputs:
      predictions: ${{parent.outputs.predictions}}
    input_data: ${{inputs.patients}}
    mini_batch_size: "5"
    mini_batch_error_threshold: 0
    resources:
      instance_count: 2
    max_concurrency_per_instance: 2
    task:
      type: run_function
      environment:
        conda_file: ../diabetes/conda.yml
      code: predict
      entry_script: predict.py
      program_arguments: --model ${{inputs.model}}
      append_row_to: ${{outputs.predictions}}
