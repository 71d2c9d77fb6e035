type: spark
name: totals
compute: azureml:pool
code: src
entry: {file: main.py}
py_files: [main.py]
args: --prices ${{inputs.prices}}
inputs:
  prices: {type: uri_file, path: table/prices.csv, mode: direct}
conf:
  spark.driver.cores: 1
  spark.driver.memory: 1g
  spark.executor.cores: 1
  spark.executor.memory: 1g
  spark.executor.instances: 2
resources: {runtime_version: "3.5"}
