"""Finds the device that the user asked for, or says why it cannot be had."""

import os
import warnings
from pathlib import Path

import torch

from w2v_xla.backends.base import Backend
from w2v_xla.backends.cpu.backend import CpuBackend
from w2v_xla.backends.cuda.backend import CudaBackend
from w2v_xla.backends.torch_tpu import private as torch_tpu_private
from w2v_xla.backends.torch_tpu.backend import TorchTpuBackend
from w2v_xla.chips import CHIPS
from w2v_xla.config import TrainConfig
from w2v_xla.errors import W2vError
from w2v_xla.versions import installed_version

_GOOGLE_PCI_VENDOR = "0x1ae0"
_TPU_PCI_DEVICES = {
    "0x0027": "v3",
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "tpu7x",
}
_TORCH_XLA_ONLY = ("v3", "v4")
# Regular expressions for the warnings that a user cannot act on. Those of correctness and of deprecation stay.
_TORCH_TPU_WARNINGS = (
    "//TorchTpu/ApiStage/ExperimentalApi/",  # Most of its interface is marked as experimental.
    "//TorchTpu/Performance// TPU is using HIGHEST precision",  # train.precision=fp32 asks for that.
    "The .grad attribute of a Tensor that is not a leaf",  # Its matmuls read it.
)


def tpu_generation() -> str | None:
    """Looks at the PCI bus: loading libtpu to find out would query the cloud's metadata server."""
    for device in Path("/sys/bus/pci/devices").glob("*"):
        vendor, model = ((device / name).read_text().strip() for name in ("vendor", "device"))
        if vendor == _GOOGLE_PCI_VENDOR and model in _TPU_PCI_DEVICES:
            return _TPU_PCI_DEVICES[model]
    return None


def has_tpu() -> bool:
    return tpu_generation() is not None


def uses_torch_tpu(device: str) -> bool:
    """Says whether a resolved `device` is TorchTPU's. Of two installed runtimes, only one fits the installed torch."""
    return device in ("tpu", "xla") and bool(installed_version("torch_tpu")) and torch.__version__ >= "2.15"


def resolve_device(device: str) -> str:
    """Returns tpu, xla, cuda or cpu, and refuses a device that the machine lacks."""
    if device == "auto":
        return "tpu" if has_tpu() else "cuda" if torch.cuda.is_available() else "cpu"
    if device == "tpu" and not has_tpu():
        raise W2vError("This machine has no TPU. Run on a TPU VM, or pass --device cuda, --device xla or --device cpu.")
    if device == "cuda" and not torch.cuda.is_available():
        fix = "Check nvidia-smi and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "Install a CUDA build of torch"
        raise W2vError(f"PyTorch sees no GPU. {fix}, or pass --device cpu.")
    if device == "xla" and has_tpu() and os.environ.get("PJRT_DEVICE", "TPU") == "TPU":
        return "tpu"
    return device


def open_backend(device: str, train: TrainConfig, embedded: bool = False) -> Backend:
    """An `embedded` backend works in someone else's program: alone, on one device, leaving the process as it was."""
    device = resolve_device(device)
    if device == "cpu":
        return CpuBackend(train, embedded)
    if device == "cuda":
        return CudaBackend(train, embedded)
    if train.precision == "fp16":
        raise W2vError("The precision fp16 is for older GPUs. On a TPU or XLA, choose bf16 or fp32.")
    chip = CHIPS.get(tpu_generation() or "") if device == "tpu" else None
    if uses_torch_tpu(device):
        register_torch_tpu(on_tpu=device == "tpu")
        return TorchTpuBackend(train, device == "tpu", embedded, chip)
    import_torch_xla(on_tpu=device == "tpu")
    from w2v_xla.backends.xla.backend import XlaBackend

    return XlaBackend(train, embedded, chip)


def register_torch_tpu(on_tpu: bool) -> None:
    """Makes the device `tpu` usable: a chip if `on_tpu`, and otherwise XLA's CPU plugin."""
    for message in _TORCH_TPU_WARNINGS:
        warnings.filterwarnings("ignore", message)
    if not on_tpu:
        if "xla_cpu_pjrt" not in os.environ.get("TPU_LIBRARY_PATH", ""):  # As scripts/torch-tpu-env sets it.
            raise W2vError("TorchTPU needs a TPU, and this machine has none. Pass --device cpu or --device cuda.")
        torch_tpu_private.register_device()
    elif (generation := tpu_generation()) in _TORCH_XLA_ONLY:
        raise W2vError(f"TorchTPU does not support a TPU {generation}. {_get_torch_xla_advice(on_tpu)}")
    elif str(torch.accelerator.current_accelerator()) != "tpu":  # torch.tpu exists even without a chip.
        raise W2vError(
            "TorchTPU is installed, but sees no chip. It needs read and write access to the chip's group in /dev/vfio "
            "(in a container, pass it in), and TORCH_DEVICE_BACKEND_AUTOLOAD unset."
        )


def _get_torch_xla_advice(on_tpu: bool) -> str:
    return (
        "For torch_xla, which needs Python 3.12 or 3.13, run `scripts/setup xla` in a clone of w2v_xla and use the "
        f"commands in .venv-xla/bin, or install w2v_xla's `{'tpu' if on_tpu else 'xla'}` extra on one of those Pythons."
    )


def _get_install_advice(on_tpu: bool) -> str:
    """Names the preferred runtime for this machine. scripts/setup finds the Python that each one needs."""
    if not on_tpu or tpu_generation() in _TORCH_XLA_ONLY:
        return _get_torch_xla_advice(on_tpu)
    return (
        "For TorchTPU, run `scripts/setup` in a clone of w2v_xla and use the commands in .venv/bin, or install "
        "w2v_xla's `torch-tpu` extra."
    )


def import_torch_xla(on_tpu: bool) -> None:
    if on_tpu and tpu_generation() == "tpu7x":
        raise W2vError(f"A TPU7x needs TorchTPU. {_get_install_advice(on_tpu)}")
    if not (version := installed_version("torch_xla")):
        runtime = "a TPU runtime" if on_tpu else "torch_xla"
        raise W2vError(f"This device needs {runtime}, which is not installed. {_get_install_advice(on_tpu)}")
    advice = _get_torch_xla_advice(on_tpu)
    if on_tpu and not installed_version("libtpu"):
        raise W2vError(f"This device needs libtpu, which is not installed. {advice}")
    if version.split(".")[:2] != torch.__version__.split(".")[:2]:
        raise W2vError(f"torch_xla {version} does not work with torch {torch.__version__}. {advice}")
    if on_tpu:
        os.environ["PJRT_DEVICE"] = "TPU"
    elif os.environ.setdefault("PJRT_DEVICE", "CPU") == "TPU":
        raise W2vError("PJRT_DEVICE is TPU, but this machine has no TPU. Unset it to use XLA on the CPU.")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # XLA's warnings are meant for torch_xla's makers.
    try:
        import torch_xla  # noqa: F401
    except ImportError as error:
        if "libpython" in str(error):
            advice = "Use a Python built with --enable-shared, such as the system's."
        raise W2vError(f"torch_xla does not load ({error}). {advice}") from None
