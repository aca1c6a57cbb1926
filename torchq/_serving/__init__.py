"""Serves a model by OpenAI's protocol, on the routes and handlers of `transformers serve`."""
