"""Imported first by a program that must start in a new interpreter and then loads large libraries.

Collecting garbage during those imports and again at exit takes a third of such a program's time.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)  # the first hook to be registered is the last to run
