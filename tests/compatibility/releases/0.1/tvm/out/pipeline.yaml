# Imported from the TVM pipeline configuration pipeline_config.
version: 1

inputs: [data_a, data_b]

modules:
  mod0:
    onnx: ../m0.onnx
    inputs: {data: inputs.data_a}
    worker: {}
  mod1:
    onnx: ../m1.onnx
    inputs: {x: mod0.z}
    worker: {}
  mod2:
    onnx: ../m2.onnx
    inputs: {c: inputs.data_b, b: mod0.a, a: mod1.y}
    worker: {}

outputs:
  "0": mod2.y
  "1": mod0.a

params:
  param_0: mod1
