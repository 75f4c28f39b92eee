# A sound file of up to 30 s to its text, with Whisper tiny. Downloads 150 MB once.
api: [transcriptions]

inputs:
  audio: {dtype: bytes, shape: []}
  language: {dtype: string, shape: [], default: en}

modules:
  prepare:
    python: hearing.py:Prepare
    files: {config: "hf://Xenova/whisper-tiny/generation_config.json"}
    inputs: {audio: inputs.audio, language: inputs.language}
    outputs:
      features: {dtype: float32, shape: [1, 80, 3000]}
      start: {dtype: int64, shape: [4]}
  encode:
    onnx: hf://Xenova/whisper-tiny/onnx/encoder_model.onnx
    inputs: {input_features: prepare.features}
  decode:
    generate: hf://Xenova/whisper-tiny
    options: {model: onnx/decoder_model_merged.onnx}
    args: {max_tokens: 448}    # its whole context: some scripts take several tokens a letter
    inputs: {input_ids: prepare.start, encoder_hidden_states: encode.last_hidden_state}
  join:
    python: hearing.py:join
    inputs: {pieces: decode.text}
    outputs: {text: {dtype: string, shape: []}}

outputs: {text: join.text}
