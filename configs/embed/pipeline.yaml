# Text to unit-length all-MiniLM-L6-v2 embeddings. Needs the `examples` extra, and downloads 90 MB once.
#   stagewise run configs/embed/pipeline.yaml -i 'text=["a cat", "a dog"]'
api: [embeddings]

inputs:
  text: {dtype: string, shape: [n]}

modules:
  tokenize:
    python: stages.py:Tokenize
    files: {vocabulary: "hf://Xenova/all-MiniLM-L6-v2/tokenizer.json"}
    args: {max_length: 256}
    inputs: {text: inputs.text}
    outputs: [ids, mask, types]
  encode:
    onnx: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
    inputs: {input_ids: tokenize.ids, attention_mask: tokenize.mask, token_type_ids: tokenize.types}
    # The mask hides the padding from the model, so joining requests changes no result.
    batch:
      max_size: 16
      pad: {input_ids: 0, attention_mask: 0, token_type_ids: 0}
      mask: attention_mask
  pool:
    python: stages.py:pool
    inputs: {hidden: encode.last_hidden_state, mask: tokenize.mask}
    outputs:
      embedding: {dtype: float32, shape: [n, 384]}

outputs:
  embedding: pool.embedding

warmup:
  - text: ["The night train to the coast leaves at ten, and it is usually full by the second stop."]
