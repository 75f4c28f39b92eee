name: tuned
inputs:
  x: {dtype: float32, shape: [n]}
  factor: {dtype: float32, shape: [], default: 3}
modules:
  scale: {python: "stages.py:scale", inputs: {x: inputs.x, factor: inputs.factor}, outputs: [y]}
  add: {onnx: add.onnx, inputs: {x: scale.y}}
outputs: {y: add.y}
params: {offset: add}
warmup: [{x: [1, 2]}]
