# A video file's bytes to a stream of tracked lines of text, one chunk for each frame.
# OCR_MODELS is the folder of the PaddleOCR models.
inputs:
  video: {dtype: bytes, shape: []}

modules:
  decode:
    python: stages.py:decode
    args: {long_side: 640}
    inputs: {video: inputs.video}
    outputs:
      tensor: {dtype: float32, shape: [1, 3, height, width]}
      size: {dtype: int64, shape: [2]}
      frame: {dtype: int64, shape: []}
  detect:
    onnx: ${OCR_MODELS}/PP-OCRv6_det_small.onnx
    inputs: {x: decode.tensor}
    for_each: [x]
    batch: {max_size: 4}
  locate:
    python: stages.py:locate
    inputs: {heat: detect.0, size: decode.size}
    for_each: [heat, size]
    outputs: {boxes: {dtype: int32, shape: [n, 4]}}
  track:
    python: stages.py:track
    inputs: {boxes: locate.boxes, frame: decode.frame}
    for_each: [boxes, frame]
    # Tracks pass from frame to frame, and on to the session's next clip.
    state: {memory: {from: memory, initial: {tracks: [], next_id: 0}}}
    outputs: {result: {dtype: json}, memory: {dtype: json}}

outputs: {result: track.result}
