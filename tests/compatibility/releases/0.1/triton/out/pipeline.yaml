# Imported from the Triton model score.
version: 1
name: score

inputs:
  TEXT: {dtype: bytes, shape: [batch, 1]}
  BONUS: {dtype: float32, shape: [batch, 1], optional: true}

workers:
  count: {}
  total: {}

modules:
  count_text:
    python: stagewise.importers.triton.steps:convert
    args: {shape: [-1, 1], reshape: [-1]}
    inputs: {value: inputs.TEXT}
    outputs: {value: {dtype: bytes, shape: [-1]}}
  count:
    python: stagewise.importers.triton.steps:PythonModel
    files: {model: ../models/count/1/model.py}
    inputs: {text: count_text.value}
    outputs: {counts: {dtype: float32, shape: [-1, 2]}}
    worker: count
  twice:
    pipeline: ensembles/twice.yaml
    inputs: {in: count.counts}
  total:
    python: optional_inputs.py:StepTotal
    files: {model: ../models/total/1/model.py}
    inputs: {x: twice.out, bonus: inputs.BONUS}
    outputs: {sum: {dtype: float32, shape: [-1]}}
    worker: total
  total_sum:
    python: stagewise.importers.triton.steps:convert
    args: {shape: [-1], reshape: [-1, 1]}
    inputs: {value: total.sum}
    outputs: {value: {dtype: float32, shape: [-1, 1]}}
  echo_a:
    python: stagewise.importers.triton.steps:convert
    args: {dtype: string}
    inputs: {value: inputs.TEXT}
    outputs: {value: {dtype: string, shape: [-1, 1]}}
  echo:
    onnx: ../models/echo/1/model.onnx
    inputs: {a: echo_a.value}
  echo_b:
    python: stagewise.importers.triton.steps:convert
    args: {dtype: bytes}
    inputs: {value: echo.b}
    outputs: {value: {dtype: bytes, shape: [-1, 2]}}

outputs:
  TOTAL: total_sum.value
  COUNTS: count.counts
  ECHO: echo_b.value
