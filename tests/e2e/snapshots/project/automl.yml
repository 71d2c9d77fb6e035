type: automl
name: auto
compute: azureml:pool
task: regression
primary_metric: r2_score
target_column_name: price
training_data: {type: uri_file, path: table/prices.csv}
n_cross_validations: 2
limits: {max_trials: 2, max_concurrent_trials: 1, timeout_minutes: 20}
