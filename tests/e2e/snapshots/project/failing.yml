name: broken
compute: azureml:pool
command: echo no such table >&2; exit 3
environment: host
