type: pipeline
name: batches
settings: {default_compute: "azureml:pool", force_rerun: true}
jobs:
  score:
    type: parallel
    inputs:
      table: {type: uri_folder, path: table}
    outputs:
      scores: {type: uri_file}
    input_data: ${{inputs.table}}
    mini_batch_size: "5"
    mini_batch_error_threshold: 0
    error_threshold: -1
    max_concurrency_per_instance: 2
    retry_settings: {max_retries: 0, timeout: 30}
    task:
      type: run_function
      environment: host
      code: src
      entry_script: main.py
      program_arguments: --fast
      append_row_to: ${{outputs.scores}}
