"""OpenAI's and Cohere's APIs, for the pipelines whose `api` offers them."""
