"""Prefix trees of tokens: packing, attention and sampling."""
