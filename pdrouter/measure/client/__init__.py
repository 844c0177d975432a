"""The load generator: it sends requests to an OpenAI endpoint and times them."""
