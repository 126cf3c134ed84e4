"""Holding the server's logprobs against transformers'."""
