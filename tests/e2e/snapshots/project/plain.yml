name: plain
compute: azureml:pool
command: echo hello
environment: host
