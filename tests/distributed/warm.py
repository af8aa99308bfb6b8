"""Imported by the server that ranks are forked from, so that numba starts once and not in each."""

import emberstore as es

es.hash_ids(1)
