"""The trainer, for any objective: run.py sets a run up, loop.py is the host's work and step.py the device's."""
