# Two nodes with two processes each train one model.
command: python fit_line.py --steps ${{inputs.steps}}
code: src
environment:
  conda_file: conda.yml
inputs:
  steps: 200
distribution:
  type: pytorch
  process_count_per_instance: 2
resources:
  instance_count: 2
queue_settings:
  job_tier: spot
