type: pipeline
name: flow
settings: {default_compute: "azureml:pool", force_rerun: true}
inputs:
  table: {type: uri_folder, path: table}
  rate: 0.1
outputs:
  model: {type: uri_folder}
jobs:
  split:
    command: cp -r ${{inputs.table}}/. ${{outputs.part}}
    environment: host
    inputs: {table: "${{parent.inputs.table}}"}
    outputs: {part: {type: uri_folder}}
  fit:
    command: echo ${{inputs.part}} ${{inputs.rate}} ${{outputs.model}}
    environment: host
    inputs:
      part: ${{parent.jobs.split.outputs.part}}
      rate: ${{parent.inputs.rate}}
    outputs: {model: "${{parent.outputs.model}}"}
