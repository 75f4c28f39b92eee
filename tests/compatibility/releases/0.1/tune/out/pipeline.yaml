# Written by `stagewise tune` from ../pipeline.yaml, for throughput on 2 cores.
# - 22184.9 requests a second, p99 0.4 ms with 8 in flight: scale+add in 1 replica of 2 threads
# Also tried:
# - 13558.7 requests a second, p99 1.4 ms with 12 in flight: scale+add in 2 replicas of 1 thread
version: 1
name: tuned

inputs:
  x: {dtype: float32, shape: [n]}
  factor: {dtype: float32, shape: [], default: 3}

modules:
  scale:
    python: "../stages.py:scale"
    inputs: {x: inputs.x, factor: inputs.factor}
    outputs: [y]
    worker: main
  add:
    onnx: ../add.onnx
    inputs: {x: scale.y}
    worker: main

outputs:
  y: add.y

params:
  offset: add

warmup: [{x: [1, 2]}]

workers:
  main: {replicas: 1, threads: 2}
