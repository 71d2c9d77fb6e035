$schema: https://azuremlschemas.azureedge.net/latest/commandComponent.schema.json
name: split_patients
environment:
  conda_file: ../../diabetes/conda.yml
code: ../split
command: python split.py ${{inputs.table}} ${{outputs.training}} ${{outputs.held_out}}
inputs:
  table:
    type: uri_file
outputs:
  training:
    type: uri_file
  held_out:
    type: uri_folder
