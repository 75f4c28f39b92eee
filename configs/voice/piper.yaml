# Text to speech with Piper, streamed sentence by sentence. Downloads 60 MB once.
api: [speech]

inputs:
  text: {dtype: string, shape: []}
  speed: {dtype: float32, shape: [], default: 1}
  variation: {dtype: float32, shape: [], default: 1}    # 0 gives the same sound every time

modules:
  phonemes:
    python: speaking.py:Phonemes
    files: {config: "hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx.json"}
    inputs: {text: inputs.text, speed: inputs.speed, variation: inputs.variation}
    outputs:
      ids: {dtype: int64, shape: [1, n]}
      length: {dtype: int64, shape: [1]}
      scales: {dtype: float32, shape: [3]}
      rate: {dtype: int64, shape: []}
  synthesize:
    onnx: hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx
    inputs: {input: phonemes.ids, input_lengths: phonemes.length, scales: phonemes.scales}
    for_each: [input, input_lengths, scales]
  flatten:
    python: speaking.py:flatten
    inputs: {sound: synthesize.output, rate: phonemes.rate}
    for_each: [sound, rate]
    outputs:
      audio: {dtype: float32, shape: [samples]}
      sample_rate: {dtype: int64, shape: []}

outputs: {audio: flatten.audio, sample_rate: flatten.sample_rate}
