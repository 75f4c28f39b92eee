# One turn of a conversation: the reply streams out, and then the history gains both sides.
inputs:
  question: {dtype: string, shape: []}
  history: {dtype: json}
  max_tokens: {dtype: int64, shape: []}

modules:
  prompt:
    python: conversation.py:prompt
    args: {system: You are a voice assistant. Answer in plain spoken sentences.}
    inputs: {question: inputs.question, history: inputs.history}
    outputs: {messages: {dtype: json}}
  chat:
    pipeline: ../chat/pipeline.yaml
    inputs: {messages: prompt.messages, max_tokens: inputs.max_tokens}
  remember:
    python: conversation.py:remember
    args: {max_characters: 6000}
    inputs: {messages: prompt.messages, reply: chat.text}
    outputs: {history: {dtype: json}}

outputs: {text: chat.text, history: remember.history}
