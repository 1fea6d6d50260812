"""The backend for torch_xla. A TPU runs all of this but tracing.py.

Import it only after select.import_torch_xla, which chooses the device before the runtime starts.
"""
