# Reads one line. The recogniser answers with some 10 MB a line: spelling that out at once, in a
# pipeline that runs for each line, keeps a dense page from holding hundreds of MB.
inputs:
  line: {dtype: float32, shape: [1, 3, 48, width]}

modules:
  recognize:
    onnx: ${OCR_MODELS}/PP-OCRv6_rec_small.onnx
    inputs: {x: inputs.line}
  spell:
    python: recognition.py:Spell
    files: {model: "${OCR_MODELS}/PP-OCRv6_rec_small.onnx"}
    inputs: {probabilities: recognize.0}
    outputs:
      text: {dtype: string, shape: []}
      score: {dtype: float32, shape: []}

outputs: {text: spell.text, score: spell.score}
