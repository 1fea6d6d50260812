"""TorchTPU, which gives PyTorch the device `tpu`, and runs a process for each device."""
