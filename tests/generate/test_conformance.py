"""The `generate` kind keeps the rules of every kind."""

from support.decoders import Reference, llm, write_export

from stagewise.backends import check_kind


def test_the_kind_conforms(bench):
    reference = Reference("grouped")
    examples = [
        (
            {"prompt": prompt, "max_tokens": 5},
            {"token": reference(prompt.encode(), 5), "prompt_tokens": len(prompt)},
        )
        for prompt in ("Hello", "A longer one")
    ]
    check_kind(bench.write(**llm(write_export(bench.folder / "model", "grouped"))), examples)
