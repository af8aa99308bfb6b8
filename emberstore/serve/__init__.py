"""`emberstore serve`: lookups over the KServe v2 HTTP protocol. The command is its only door.

`supervisor.py` is the first process, which listens and pulls. Each worker process runs `app.py`
over the read-only store of `worker.py`. All but `options.py` need the extra `serve`.
"""
