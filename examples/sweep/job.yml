$schema: https://azuremlschemas.azureedge.net/latest/sweepJob.schema.json
type: sweep
display_name: digits-network
experiment_name: digits
compute: azureml:cpu-cluster
trial:
  environment:
    conda_file: ../diabetes/conda.yml
  code: src
  command: >-
    python trial.py
    --learning-rate ${{search_space.learning_rate}}
    --hidden-units ${{search_space.hidden_units}}
    --model-folder ${{outputs.model}}
outputs:
  model:
    type: uri_folder
search_space:
  learning_rate:
    type: loguniform
    # These are natural logarithms: from 0.00001 to 0.05.
    min_value: -11.5
    max_value: -3
  hidden_units:
    type: choice
    values: [16, 64, 256]
sampling_algorithm:
  type: random
  rule: sobol
  seed: 1
objective:
  primary_metric: accuracy
  goal: maximize
early_termination:
  type: bandit
  slack_factor: 0.2
  delay_evaluation: 10
limits:
  max_total_trials: 8
  max_concurrent_trials: 2
  trial_timeout: 600
