# A language model under OpenAI's chat and completions APIs. Needs the `generate` extra.
#   make models/smollm2-fp32    # or set CHAT_MODEL to another export
#   stagewise serve configs/chat/pipeline.yaml --rest-port 8000
api: [chat, completions]

inputs:
  messages: {dtype: json, optional: true}
  prompt: {dtype: string, shape: [], optional: true}
  max_tokens: {dtype: int64, shape: [], optional: true}
  temperature: {dtype: float32, shape: [], optional: true}
  top_p: {dtype: float32, shape: [], optional: true}
  top_k: {dtype: int64, shape: [], optional: true}
  seed: {dtype: int64, shape: [], optional: true}
  stop: {dtype: json, optional: true}

modules:
  model:
    generate: ${CHAT_MODEL:-../../models/smollm2-fp32}
    inputs:
      messages: inputs.messages
      prompt: inputs.prompt
      max_tokens: inputs.max_tokens
      temperature: inputs.temperature
      top_p: inputs.top_p
      top_k: inputs.top_k
      seed: inputs.seed
      stop: inputs.stop

outputs:
  text: model.text
  finish_reason: model.finish_reason
  prompt_tokens: model.prompt_tokens
  completion_tokens: model.completion_tokens
