type: sweep
name: search
compute: azureml:pool
trial:
  command: echo ${{search_space.rate}} ${{inputs.epochs}}
  environment: host
  resources: {cpu: 2, gpu: 0.25}
inputs: {epochs: 3}
search_space:
  rate: {type: choice, values: [0.1, 0.2, 0.3]}
sampling_algorithm: grid
objective: {primary_metric: loss, goal: minimize}
early_termination: {type: bandit, slack_factor: 0.2, delay_evaluation: 10}
limits: {max_total_trials: 3, max_concurrent_trials: 1, trial_timeout: 600}
