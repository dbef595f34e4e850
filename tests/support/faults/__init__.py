"""Makes a worker process crash, hang or compute wrongly at a chosen moment.

A test names a function of `actions.py`, and perhaps one of `conditions.py`:

    server.faults.on_step(partial(actions.sleep, seconds=9), when=conditions.decoding, once=True)

`injection.py` writes their names and keyword arguments to a JSON file (`orders.py`). Inside the
worker, `hook.py` reads that file and calls them. Stoker itself knows nothing of this.
"""
