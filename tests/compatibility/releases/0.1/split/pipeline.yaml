# Written by `stagewise split` from tangled.onnx. Timed on one thread: x [1, 2], late [1, 2], flag
# [], unused [1].
version: 1

inputs:
  x: {dtype: float32, shape: [-1, 2]}
  late: {dtype: float32, shape: [-1, 2]}
  flag: {dtype: bool, shape: []}
  unused: {dtype: float32, shape: [1]}

modules:
  # 2 nodes, 0.02 ms
  part1:
    onnx: part1.onnx
    inputs: {x: inputs.x}
    worker: {}
  # 4 nodes, 0.14 ms
  part2:
    onnx: part2.onnx
    inputs: {late: inputs.late, flag: inputs.flag, a: part1.a, b: part1.b}
    worker: {}

outputs:
  y: part2.y
  b: part1.b
  late: inputs.late
  w2: part2.w2
