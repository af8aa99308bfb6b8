"""Imported by the server that ranks are forked from, so that slow starts are paid for once."""

import torch._dynamo  # noqa: F401 (the first optimizer imports it)

import emberstore as es

es.hash_ids(1)
