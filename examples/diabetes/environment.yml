$schema: https://azuremlschemas.azureedge.net/latest/environment.schema.json
name: diabetes-sklearn
description: scikit-learn and MLflow. With no image named, they go on Runyard's own small base.
conda_file: conda.yml
