"""The `generate` kind: a decoder's token loop, with continuous batching."""
