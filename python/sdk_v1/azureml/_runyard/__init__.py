"""The workings of `azureml.core`. They live apart, because installed packages import private names from there."""
