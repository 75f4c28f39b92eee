# For each pipeline file that the release wrote: a request, and its right result.
split/pipeline.yaml:
  inputs: {x: [[1, 2]], late: [[1, 1]], flag: true, unused: [0]}
  # a = x * w * w, and y = (3a + 3a) + late - a.
  outputs: {y: [[21, 91]]}
tune/out/pipeline.yaml:
  inputs: {x: [1, 2]}
  outputs: {y: [13, 16]}
triton/out/pipeline.yaml:
  # The text is "a cat".
  inputs: {TEXT: [[!!binary YSBjYXQ=]], BONUS: [[1]]}
  outputs: {TOTAL: [[855]], ECHO: [[!!binary YSBjYXQ=, !!binary YSBjYXQ=]]}
tvm/out/pipeline.yaml:
  inputs: {data_a: [1, 2], data_b: [2, 3]}
  outputs: {"0": [16, 12]}
