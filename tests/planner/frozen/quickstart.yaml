# Written by `stagewise tune` from ../../../configs/quickstart/pipeline.yaml, for throughput on 2
# cores.
# - 2316.6 requests a second, p99 8.0 ms with 8 in flight: normalize+classify+describe in 1 replica
#   of 2 threads
# Also tried:
# - 1865.6 requests a second, p99 13.6 ms with 12 in flight: normalize+classify+describe in 2
#   replicas of 1 thread
version: 1
name: quickstart

inputs:
  pixels: {dtype: uint8, shape: [n, 3]}
  dark_below: {dtype: float32, shape: [], default: 0.5}

modules:
  normalize:
    python: "../../../configs/quickstart/stages.py:normalize"
    inputs: {pixels: inputs.pixels}
    outputs: [tint, brightness]
    worker: main
  classify:
    onnx: ../../../configs/quickstart/palette.onnx
    inputs: {tint: normalize.tint}
    worker: main
  describe:
    python: "../../../configs/quickstart/stages.py:describe"
    inputs:
      probabilities: classify.probabilities
      brightness: normalize.brightness
      dark_below: inputs.dark_below
    outputs: {name: {dtype: string, shape: [n]}}
    worker: main

outputs:
  name: describe.name
  probabilities: classify.probabilities

params:
  palette: classify

warmup: [{pixels: [[250, 10, 10], [0, 20, 90]]}]

workers:
  main: {replicas: 1, threads: 2}
