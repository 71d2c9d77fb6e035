type: command
name: train
display_name: Train a model
experiment_name: prices
description: Uses nearly every key
tags: {team: vision}
properties: {ticket: "7"}
compute: azureml:pool
command: python main.py ${{inputs.prices}} ${{inputs.rate}} ${{outputs.model}}
code: src
environment: azureml:training@latest
environment_variables: {MODE: fast}
inputs:
  rate: 0.10
  prices: {type: uri_file, path: "azureml:prices@latest"}
  local: {type: uri_folder, path: table, mode: download}
  remote: {type: uri_file, path: "https://localhost:1/prices.csv", mode: direct}
outputs:
  model: {type: custom_model, name: ridge, version: "3"}
  report: {path: "azureml://datastores/workspaceblobstore/paths/reports/${{name}}", if_exists: merge}
  scratch:
resources:
  cpu: 1.5
  memory: 2Gi
  gpu: 2
  gpu_model: A100
  gpu_memory: 40Gi
  instance_count: 2
  shm_size: 1g
distribution: {type: pytorch, process_count_per_instance: 2}
queue_settings: {priority: high, job_tier: spot}
retries: 2
resume: false
keep_workdir: 1GB
allow_oom_kills: true
limits: {timeout: 3600, no_progress_timeout: 600}
services:
  board: {type: tensor_board, log_dir: logs}
identity: {type: managed}
