# Routes a support message to a topic: by keywords when they are clear, else by its embedding.
#   stagewise run configs/cascade/pipeline.yaml -i 'text=The box never turned up'
inputs:
  text: {dtype: string, shape: []}

modules:
  keywords:
    python: stages.py:Keywords
    files: {topics: topics.yaml}
    inputs: {text: inputs.text}
    outputs:
      topic: {dtype: string, shape: []}
      confident: {dtype: bool, shape: []}
      sentences: {dtype: string, shape: [1]}
  embed:
    pipeline: ../embed/pipeline.yaml
    when: not keywords.confident
    inputs: {text: keywords.sentences}
  nearest:                                  # skipped whenever `embed` is
    python: stages.py:Nearest
    files: {topics: topics.yaml, centres: centres.npy}
    inputs: {embedding: embed.embedding}
    outputs:
      topic: {dtype: string, shape: []}

outputs:
  topic: [nearest.topic, keywords.topic]    # the first that is present
  by_keywords: keywords.confident

warmup:
  - text: I would like a refund for last month.
  - text: The box I ordered two weeks ago never turned up at my door.
