$schema: https://azuremlschemas.azureedge.net/latest/data.schema.json
name: diabetes
description: 442 patients, from Efron, Hastie, Johnstone and Tibshirani (2004), "Least Angle Regression".
type: uri_file
path: data/diabetes.csv
