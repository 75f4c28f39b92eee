# An image file's bytes to its lines of text. OCR_MODELS is the folder of the PaddleOCR models.
inputs:
  image: {dtype: bytes, shape: []}

modules:
  load:
    python: detection.py:load
    inputs: {image: inputs.image}
    outputs: [page, tensor]
  detect:
    onnx: ${OCR_MODELS}/PP-OCRv6_det_small.onnx
    inputs: {x: load.tensor}
  crop:
    python: detection.py:crop
    inputs: {page: load.page, heat: detect.0}
    outputs: {boxes: {dtype: int32}, crops: {dtype: uint8, sequence: true}, previews: {dtype: float32}}
  classify:
    onnx: ${OCR_MODELS}/ch_ppocr_mobile_v2.0_cls_mobile.onnx
    inputs: {x: crop.previews}
    for_each: [x]
    batch: {max_size: 16}
  upright:
    python: recognition.py:upright
    args: {group: 6}
    inputs: {crops: crop.crops, angles: classify.0}
    outputs: {lines: {dtype: float32, sequence: true}}
  read:
    pipeline: line.yaml
    inputs: {line: upright.lines}
    for_each: [line]
  collect:
    python: recognition.py:collect
    args: {min_score: 0.5}
    inputs: {texts: read.text, scores: read.score, boxes: crop.boxes}
    outputs: {text: {dtype: string}, scores: {dtype: float32}, boxes: {dtype: int32}}

outputs: {text: collect.text, scores: collect.scores, boxes: collect.boxes}
warmup: [{image: {file: sample.png}}]
