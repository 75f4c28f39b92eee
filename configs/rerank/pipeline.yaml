# Scores documents against a query with a cross-encoder. Needs the `examples` extra, and downloads 90 MB once.
#   stagewise run configs/rerank/pipeline.yaml -i 'query=What do cats eat?' -i 'documents=["Fish.", "Oslo."]'
api: [rerank]

inputs:
  query: {dtype: string, shape: []}
  documents: {dtype: string, shape: [n]}

modules:
  score:
    python: stages.py:CrossEncoder
    files:
      vocabulary: "hf://cross-encoder/ms-marco-MiniLM-L6-v2/tokenizer.json"
      config: "hf://cross-encoder/ms-marco-MiniLM-L6-v2/config.json"
      weights: "hf://cross-encoder/ms-marco-MiniLM-L6-v2/model.safetensors"
    inputs: {query: inputs.query, document: inputs.documents}
    # A call for each document, so that one request's documents spread over the replicas.
    for_each: [document]
    outputs:
      score: {dtype: float32, shape: [1]}

outputs:
  score: score.score

warmup:
  - query: When does the night train leave?
    documents: ["The night train to the coast leaves at ten.", "Water a plant when its soil feels dry."]
