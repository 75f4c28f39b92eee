"""Tiny decoders with random weights, exported as onnxruntime-genai's builder and Optimum do it."""

import json

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

SPECIAL = ["<s>", "</s>", "<|turn|>"]
VOCABULARY, CONTEXT, LAYERS, HEADS, SIZE = 256 + len(SPECIAL), 1024, 2, 2, 16
WIDTH = HEADS * SIZE
TOKEN_BYTES = LAYERS * 2 * WIDTH * 4
TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% for message in messages %}"
    "{% if message.role == 'robot' %}{{ raise_exception('no robots') }}{% endif %}"
    "<|turn|>{{ message.role }}:{% generation %}{{ message.content }}{% endgeneration %}"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)

_GROUPED = """
    a{n}, present_{n}_key, present_{n}_value = com.microsoft.GroupQueryAttention
        <num_heads = 2, kv_num_heads = 2, do_rotary = 1>
        (q{n}, k{n}, v{n}, past_{n}_key, past_{n}_value, last, total32, cos, sin)
"""
_PLAIN = """
    qs{n} = Reshape(q{n}, split)  qh{n} = Transpose <perm = [0, 2, 1, 3]> (qs{n})
    ks{n} = Reshape(k{n}, split)  kh{n} = Transpose <perm = [0, 2, 1, 3]> (ks{n})
    vs{n} = Reshape(v{n}, split)  vh{n} = Transpose <perm = [0, 2, 1, 3]> (vs{n})
    present_{n}_key = Concat <axis = 2> (past_{n}_key, kh{n})
    present_{n}_value = Concat <axis = 2> (past_{n}_value, vh{n})
    kt{n} = Transpose <perm = [0, 1, 3, 2]> (present_{n}_key)
    scores{n} = MatMul(qh{n}, kt{n})  masked{n} = Where(visible, scores{n}, lowest)
    shares{n} = Softmax(masked{n})  mixed{n} = MatMul(shares{n}, present_{n}_value)
    rows{n} = Transpose <perm = [0, 2, 1, 3]> (mixed{n})  a{n} = Reshape(rows{n}, join)
"""


def build_decoder(style):
    """`grouped` is the builder's and `merged` is Optimum's. `unpadded` counts positions from the
    cache's length, and `unmasked` has no causal mask once it has a cache, as older exports do.
    """
    rng = np.random.default_rng(0)
    angles = np.arange(CONTEXT)[:, None] / 100 ** np.linspace(0, 1, SIZE // 2)
    weights = {
        "words": rng.normal(size=(VOCABULARY, WIDTH)),
        "places": rng.normal(size=(CONTEXT, WIDTH)),
        "head": rng.normal(size=(WIDTH, VOCABULARY)) / 3,
        "cos": np.cos(angles),
        "sin": np.sin(angles),
        "lowest": np.array(-1e30),
    }
    integers = {"zero": 0, "one": 1, "axis1": [1], "axes12": [1, 2]}
    integers |= {"split": [0, 0, HEADS, SIZE], "join": [0, 0, WIDTH]}
    inputs = ["int64[batch, new] input_ids", "int64[batch, all] attention_mask"]
    outputs = [f"float[batch, new, {VOCABULARY}] logits"]
    body = "sizes = Shape(attention_mask)  total = Gather(sizes, one)\n"
    if style == "grouped":
        body += """x0 = Gather(words, input_ids)  total32 = Cast <to = 6> (total)
            lengths = ReduceSum <keepdims = 0> (attention_mask, axis1)
            last64 = Sub(lengths, one)  last = Cast <to = 6> (last64)"""
    else:
        inputs += ["bool[1] use_cache_branch"]
        inputs += ["int64[batch, new] position_ids"] * (style != "unpadded")
        body += f"""held = Shape(past_0_key)  two = Add(one, one)  cached = Gather(held, two)
            keys = Range(zero, total, one)  queries = Range(cached, total, one)
            column = Unsqueeze(queries, axis1)  causal = LessOrEqual(keys, column)
            earlier = Or(causal, {"use_cache_branch" if style == "unmasked" else "causal"})
            real = Cast <to = 9> (attention_mask)  wide = Unsqueeze(real, axes12)
            visible = And(earlier, wide)  word = Gather(words, input_ids)
            place = Gather(places, {"queries" if style == "unpadded" else "position_ids"})
            x0 = Add(word, place)"""
    names = {}
    for n in range(LAYERS):
        for part in "qkvo":
            weights[f"w{part}{n}"] = rng.normal(size=(WIDTH, WIDTH)) / 6
        for part in ("key", "value"):
            inputs.append(f"float[batch, {HEADS}, old, {SIZE}] past_{n}_{part}")
            outputs.append(f"float[batch, {HEADS}, all, {SIZE}] present_{n}_{part}")
            names[f"past_{n}_{part}"] = f"past_key_values.{n}.{part}"
            names[f"present_{n}_{part}"] = f"present.{n}.{part}"
        body += "".join(f"\n{part}{n} = MatMul(x{n}, w{part}{n})" for part in "qkv")
        body += (_GROUPED if style == "grouped" else _PLAIN).format(n=n)
        body += f"o{n} = MatMul(a{n}, wo{n})  s{n} = Add(x{n}, o{n})  x{n + 1} = Sin(s{n})"
    text = f"""<ir_version: 10, opset_import: ["" : 18, "com.microsoft" : 1]>
        decoder ({", ".join(inputs)}) => ({", ".join(outputs)})
        {{ {body}\n logits = MatMul(x{LAYERS}, head) }}"""
    for name, dotted in names.items():
        text = text.replace(name, f'"{dotted}"')
    model = onnx.parser.parse_model(text)
    arrays = {name: array.astype(np.float32) for name, array in weights.items()} | integers
    used = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(arrays[name]), name) for name in arrays if name in used
    )
    return model


def byte_tokenizer(*, fallback=False):
    """A token for each byte, with the byte's number: as GPT-2 spells them, or as Llama does."""
    if fallback:
        spellings = [f"<0x{byte:02X}>" for byte in range(256)]
        spellings[32] = "▁"
        space = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
        strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
        steps = [space, {"type": "ByteFallback"}, {"type": "Fuse"}, strip]
        decoder, splitter = {"type": "Sequence", "decoders": steps}, None
    else:
        printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
        spare = iter(range(256, 512))
        spellings = [chr(byte if byte in printable else next(spare)) for byte in range(256)]
        decoder = splitter = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    vocabulary = {text: number for number, text in enumerate(spellings + SPECIAL)}
    vocabulary |= {"<0x20>": VOCABULARY} if fallback else {}
    added = [{"id": vocabulary[each], "content": each, "special": True} | flags for each in SPECIAL]
    return {
        "version": "1.0",
        "added_tokens": added,
        "pre_tokenizer": splitter,
        "decoder": decoder,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": fallback},
    }


def write_export(folder, style="grouped", *, model=None, **files):
    """`files` replace or add JSON files, by their stems. Without them no token ends a reply."""
    (folder / "onnx").mkdir(parents=True)
    contents = {"tokenizer": byte_tokenizer(), "tokenizer_config": {"bos_token": "<s>"}}
    if style == "grouped":
        name = "tiny.onnx"
        contents["genai_config"] = {
            "model": {"context_length": CONTEXT, "decoder": {"filename": name}}
        }
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    else:
        name = "onnx/decoder_model_merged.onnx"
        contents["config"] = {"max_position_embeddings": CONTEXT}
        contents["tokenizer_config"]["chat_template"] = TEMPLATE
    onnx.save(model or build_decoder(style), folder / name)
    for stem, content in (contents | files).items():
        if content is not None:
            (folder / f"{stem}.json").write_text(json.dumps(content))
    return folder


class Reference:
    """Greedy decoding with no cache, batch or pieces: the whole sequence again for each token."""

    def __init__(self, style):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        model = build_decoder(style).SerializeToString()
        self._session = onnxruntime.InferenceSession(model, options)

    def __call__(self, prompt, count):
        tokens = list(prompt)
        for _ in range(count):
            known = {
                "input_ids": np.array([tokens]),
                "attention_mask": np.ones((1, len(tokens)), np.int64),
                "position_ids": np.arange(len(tokens))[None],
                "use_cache_branch": np.array([False]),
            }
            empty = np.zeros((1, HEADS, 0, SIZE), np.float32)
            feeds = {port.name: known.get(port.name, empty) for port in self._session.get_inputs()}
            tokens.append(int(self._session.run(["logits"], feeds)[0][0, -1].argmax()))
        return tokens[len(prompt) :]


def llm(folder, **keys):
    """The keys of a pipeline whose one module has every port of `generate`."""
    ports = ["messages", "prompt", "input_ids", "tools", "max_tokens", "temperature"]
    ports += ["top_p", "top_k", "seed", "stop"]
    outputs = ["token", "text", "finish_reason", "prompt_tokens", "completion_tokens"]
    module = {"generate": str(folder), "inputs": {port: f"inputs.{port}" for port in ports}}
    return {
        "inputs": {port: {"optional": True} for port in ports},
        "modules": {"llm": module | keys},
        "outputs": {port: f"llm.{port}" for port in outputs},
    }


def tokens_of(result):
    return [int(token) for token in result["token"]]


def text_of(result):
    return "".join(piece.item() for piece in result["text"])
