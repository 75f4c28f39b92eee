# Imported from the Triton model twice.
version: 1
name: twice

inputs:
  in: {dtype: float32, shape: [batch, 2]}

workers:
  affine_v: {replicas: 2}

modules:
  affine_v:
    onnx: ../../models/affine.v/1/model.onnx
    batch: {max_size: 8, max_wait_ms: 0.5}
    inputs: {x: inputs.in}
    worker: affine_v
  affine_v_2:
    onnx: ../../models/affine.v/2/model.onnx
    batch: {max_size: 8, max_wait_ms: 0.5}
    inputs: {x: affine_v.y}
    worker: affine_v

outputs:
  out: affine_v_2.y
