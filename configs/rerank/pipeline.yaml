# Scores documents against a query with a cross-encoder. Needs the `examples` extra, and downloads 90 MB once.
#   python configs/rerank/make_model.py
#   stagewise run configs/rerank/pipeline.yaml -i 'query=What do cats eat?' -i 'documents=["Fish.", "Oslo."]'
api: [rerank]

inputs:
  query: {dtype: string, shape: []}
  documents: {dtype: string, shape: [n]}

modules:
  tokenize:
    python: stages.py:Tokenize
    files: {vocabulary: "hf://cross-encoder/ms-marco-MiniLM-L6-v2/tokenizer.json"}
    args: {max_length: 512}
    inputs: {query: inputs.query, documents: inputs.documents}
    outputs: {ids: {sequence: true}, mask: {sequence: true}, types: {sequence: true}}
  score:
    onnx: model.onnx
    inputs: {ids: tokenize.ids, mask: tokenize.mask, types: tokenize.types}
    # A call for each document, so that one request's documents spread over the replicas.
    for_each: [ids, mask, types]
    batch: {max_size: 16, pad: {ids: 0, mask: 0, types: 0}, mask: mask}
  join:
    python: stages.py:join
    inputs: {scores: score.score}
    outputs:
      score: {dtype: float32, shape: [n]}

outputs:
  score: join.score

warmup:
  - query: When does the night train leave?
    documents: ["The night train to the coast leaves at ten.", "Water a plant when its soil feels dry."]
