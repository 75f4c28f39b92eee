# Names colours. Needs no download and no extras:
#   stagewise run configs/quickstart/pipeline.yaml -i 'pixels=[[250, 10, 10], [0, 20, 90]]'
name: quickstart

inputs:
  pixels: {dtype: uint8, shape: [n, 3]}
  dark_below: {dtype: float32, shape: [], default: 0.5}

modules:
  normalize:
    python: stages.py:normalize
    inputs: {pixels: inputs.pixels}
    outputs: [tint, brightness]
  classify:
    onnx: palette.onnx
    inputs: {tint: normalize.tint}
  describe:
    python: stages.py:describe
    inputs:
      probabilities: classify.probabilities
      brightness: normalize.brightness      # skips a module
      dark_below: inputs.dark_below
    outputs:
      name: {dtype: string, shape: [n]}

outputs:
  name: describe.name
  probabilities: classify.probabilities

params: {palette: classify}

warmup:
  - pixels: [[250, 10, 10], [0, 20, 90]]
