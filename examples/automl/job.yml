$schema: https://azuremlschemas.azureedge.net/latest/autoMLJob.schema.json
type: automl
display_name: diabetes-automl
experiment_name: diabetes
compute: azureml:cpu-cluster
task: regression
primary_metric: r2_score
target_column_name: progression
training_data:
  type: uri_file
  path: ../diabetes/data/diabetes.csv
n_cross_validations: 5
test_data_size: 0.2
limits:
  max_trials: 4
  max_concurrent_trials: 2
  timeout_minutes: 20
