"""A folder for each objective. Its settings.py is read with the config, and so does not import torch."""
