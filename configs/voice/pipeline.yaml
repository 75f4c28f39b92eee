# A voice assistant: a spoken question in, and the spoken answer streamed out. `make voice` runs it.
inputs:
  audio: {dtype: bytes, shape: []}
  max_tokens: {dtype: int64, shape: [], default: 160}

modules:
  listen:
    pipeline: whisper.yaml
    inputs: {audio: inputs.audio}
  answer:
    pipeline: turn.yaml
    inputs: {question: listen.text, max_tokens: inputs.max_tokens}
    state: {history: {from: history, initial: []}}
  split:
    python: conversation.py:sentences
    inputs: {text: answer.text}
    iterate: [text]
    outputs: {sentence: {dtype: string, shape: []}}
  speak:
    pipeline: piper.yaml
    inputs: {text: split.sentence}
    for_each: [text]

outputs:
  question: listen.text
  sentence: split.sentence
  audio: speak.audio
  sample_rate: speak.sample_rate
