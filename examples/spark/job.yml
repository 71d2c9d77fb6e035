# Two executors sum up the diabetes data by decade of age.
type: spark
code: src
entry:
  file: by_age.py
args: --patients ${{inputs.patients}} --summary ${{outputs.summary}}
inputs:
  patients:
    type: uri_file
    path: ../diabetes/data/diabetes.csv
    mode: direct
outputs:
  summary:
    type: uri_folder
    mode: direct
conf:
  spark.driver.cores: 1
  spark.driver.memory: 1g
  spark.executor.cores: 1
  spark.executor.memory: 1g
  spark.executor.instances: 2
resources:
  instance_type: Standard_E4s_v3
  runtime_version: "3.5"
