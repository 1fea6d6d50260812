"""Each backend's form of an operation against the plain one, in values and in gradients."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from tests.helpers import (
    NORM_MODES,
    assert_tensors_agree,
    collate,
    micro,
    needs_xla,
    relative_error,
    totals_and_gradients,
)
from w2v_xla.backends import Backend, open_backend
from w2v_xla.backends.cpu.kernels import CpuKernels
from w2v_xla.backends.cuda.kernels import CudaKernels
from w2v_xla.checkpoint.contents import State
from w2v_xla.checkpoint.models import initial_weights
from w2v_xla.families.wav2vec2.front_end import fold_group_norm
from w2v_xla.model.kernels import Kernels
from w2v_xla.model.noise import Noise
from w2v_xla.training.step import Learner

XLA_FORMS = [pytest.param(name, marks=needs_xla) for name in ("TpuKernels", "XlaKernels")]
VALID = torch.arange(11) < torch.tensor([[11], [6], [1]])
KEYS = torch.tensor([1, -2, 3], dtype=torch.int32)


def backend_with(form):
    """The TPU's and CUDA's forms run on the CPU here."""
    if form in ("CpuKernels", "CudaKernels"):
        backend = open_backend("cpu", micro().train)
        backend.kernels = CpuKernels() if form == "CpuKernels" else CudaKernels()
        return backend
    backend = open_backend("xla", micro().train)
    from w2v_xla.backends.xla import kernels

    backend.kernels = kernels.TpuKernels() if form == "TpuKernels" else kernels.XlaKernels()
    return backend


@pytest.fixture(autouse=True)
def every_form_of_the_cpu(monkeypatch):
    """Without AVX-512, and on Intel's processors, some of them are the plain ones."""
    monkeypatch.setattr(CpuKernels, "has_avx512", True)
    monkeypatch.setattr(CpuKernels, "is_intel", False)


def attention(dropout):
    def call(kernels, q, k, v):
        return kernels.attention(q, k, v, VALID.to(q.device), dropout, Noise(KEYS.to(q.device)))

    return call, [(3, 11, 6, 4)] * 3


def biased_attention(dropout):
    def call(kernels, q, k, v, bias):
        return kernels.biased_attention(q, k, v, VALID.to(q.device), dropout, Noise(KEYS.to(q.device)), bias)

    return call, [*[(3, 11, 6, 4)] * 3, (3, 6, 11, 11)]


OPERATIONS = {
    "attention": attention(0.0),
    "attention with dropout": attention(0.3),
    "biased attention": biased_attention(0.0),
    "biased attention with dropout": biased_attention(0.3),
    "causal_conv": (lambda kernels, *x: kernels.causal_conv(*x), [(2, 9, 6), (6, 1, 5)]),
    "weight_norm": (lambda kernels, *x: kernels.weight_norm(*x), [(6, 3, 4), (1, 1, 4)]),
    "layer_norm": (lambda kernels, *x: kernels.layer_norm(*x), [(2, 5, 6), (6,), (6,)]),
    "linear": (lambda kernels, *x: kernels.linear(*x), [(2, 5, 6), (4, 6), (4,)]),
    "after_activation": (lambda kernels, x, w: kernels.after_activation(lambda y: y @ w, 3 * x), [(2, 50, 6), (6, 4)]),
    "first_conv": (lambda kernels, *x: kernels.first_conv(*x), [(2, 3, 7, 10), (2, 10, 6), (6,)]),
    "first_conv, no bias": (lambda kernels, *x: kernels.first_conv(*x, None), [(2, 1, 7, 20), (2, 20, 6)]),
    "conv": (lambda kernels, *x: kernels.conv(*x, 2), [(2, 12, 6), (4, 6, 3), (4,)]),
    "conv, kernel under stride": (lambda kernels, *x: kernels.conv(*x, 3), [(2, 13, 6), (4, 6, 2), (4,)]),
    "wide conv": (lambda kernels, *x: kernels.conv(*x, 2), [(2, 12, 256), (260, 256, 3), (260,)]),
    "wide conv, kernel under stride": (lambda kernels, *x: kernels.conv(*x, 3), [(2, 13, 256), (256, 256, 2), (256,)]),
    "wide linear, after gelu": (
        lambda kernels, x, w: kernels.after_activation(lambda y: kernels.linear(y, w, None), x),
        [(2, 5, 260), (256, 260)],
    ),
    "positional_conv": (lambda kernels, *x: kernels.positional_conv(*x, 2), [(2, 11, 6), (6, 3, 4), (6,)]),
    "positional_conv, odd": (lambda kernels, *x: kernels.positional_conv(*x, 3), [(2, 16, 6), (6, 2, 5), (6,)]),
}


def value_and_gradients(function, shapes, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(device).requires_grad_() for shape in shapes]
    value = function(*inputs)
    with torch.autograd.set_multithreading_enabled(False):  # As in Graph.pending_outputs.
        gradients = torch.autograd.grad(value, inputs, torch.randn(value.shape, generator=generator).to(device))
    results = [x.detach().flatten() for x in (value, *gradients)]
    return torch.cat(results).cpu().split([len(x) for x in results])


def assert_all_agree(ours, plain):
    assert max(map(relative_error, ours, plain)) < 1e-5


ATTENTION = ["attention", "attention with dropout"]
BIASED = ["biased attention", "biased attention with dropout"]
LINEAR = ["linear", "wide linear, after gelu"]
# The operations that each has a form of its own for. CUDA's fused attention draws its own dropout mask.
OWN_FORMS = {
    "CpuKernels": [
        *(*ATTENTION, *BIASED, *LINEAR, "weight_norm", "after_activation", "causal_conv"),
        *("wide conv", "wide conv, kernel under stride"),
    ],
    "CudaKernels": ["attention", "weight_norm", "causal_conv", "first_conv", "first_conv, no bias"],
    "TpuKernels": [*ATTENTION, *LINEAR, "layer_norm"],
    "XlaKernels": [*LINEAR, "layer_norm", "positional_conv", "positional_conv, odd"],
}
CASES = [
    pytest.param(form, name, marks=[needs_xla] * (form not in ("CpuKernels", "CudaKernels")))
    for form, names in OWN_FORMS.items()
    for name in names
]


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(str(function))
        return function(*args, **kwargs or {})


def operations_run(kernels, name):
    operation, shapes = OPERATIONS[name]
    with Calls() as calls:
        value_and_gradients(lambda *x: operation(kernels, *x), shapes)
    return calls.names


@pytest.mark.parametrize("form", ["CpuKernels", "CudaKernels", *XLA_FORMS])
def test_the_cases_are_those_in_which_a_form_is_not_the_plain_one_itself(form):
    kernels = backend_with(form).kernels
    differing = {name for name in OPERATIONS if operations_run(kernels, name) != operations_run(Kernels(), name)}
    assert differing - ({"attention with dropout"} if form == "CudaKernels" else set()) == set(OWN_FORMS[form])


def test_the_cpus_wide_products_compile():
    operation, shapes = OPERATIONS["wide conv"]
    compiled = torch.compile(operation, fullgraph=True, backend="eager")
    assert_all_agree(*(value_and_gradients(lambda *x, f=f: f(CpuKernels(), *x), shapes) for f in (compiled, operation)))


def shifted_conv1d(x, weight, bias, groups):
    """fairseq's way: pad both sides, and drop the frame that an even kernel adds."""
    y = F.conv1d(x.transpose(1, 2), weight, bias, padding=weight.shape[2] // 2, groups=groups)
    return y[:, :, : x.shape[1]].transpose(1, 2)


def norm_by_definition(x, weight, bias):
    return (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt() * weight + bias


DEFINITIONS = types.SimpleNamespace(
    first_conv=lambda x, weight, bias: (x @ weight[:, None] + (0 if bias is None else bias)).flatten(0, 1),
    weight_norm=lambda direction, magnitude: magnitude * direction / direction.norm(dim=(0, 1), keepdim=True),
    layer_norm=norm_by_definition,
    linear=lambda x, weight, bias: x @ weight.T + (0 if bias is None else bias),
    after_activation=lambda layer, x: layer(x * (1 + torch.erf(x / 2**0.5)) / 2),
    conv=lambda x, weight, bias, stride: (
        torch.einsum("btik,oik->bto", x.unfold(1, weight.shape[2], stride), weight) + bias
    ),
    positional_conv=shifted_conv1d,
    causal_conv=lambda x, weight: F.conv1d(F.pad(x.mT, (weight.shape[2] - 1, 0)), weight, groups=len(weight)).mT,
)


@pytest.mark.parametrize("form", ["CpuKernels", "CudaKernels", *XLA_FORMS])
@pytest.mark.parametrize("name", [name for name in OPERATIONS if name not in ATTENTION + BIASED])
def test_each_backend_computes_an_operations_definition(form, name):
    """Also where it has the plain form, which is so held to something other than itself."""
    backend, (operation, shapes) = backend_with(form), OPERATIONS[name]
    ours = value_and_gradients(lambda *x: operation(backend.kernels, *x), shapes, backend.device)
    assert_all_agree(ours, value_and_gradients(lambda *x: operation(DEFINITIONS, *x), shapes))


@pytest.mark.parametrize(("form", "name"), CASES)
def test_a_form_equals_the_plain_one(form, name):
    backend, (operation, shapes) = backend_with(form), OPERATIONS[name]
    ours = value_and_gradients(lambda *x: operation(backend.kernels, *x), shapes, backend.device)
    assert_all_agree(ours, value_and_gradients(lambda *x: operation(Kernels(), *x), shapes))


@NORM_MODES
@pytest.mark.parametrize("form", ["CpuKernels", *XLA_FORMS])
def test_a_whole_step_equals_the_plain_one(form, mode):
    config = micro(*mode, "model.encoder_layerdrop=0")
    batch = collate(config, [4000, 2345, 0])
    (totals, gradients), (plain_totals, plain_gradients) = (
        totals_and_gradients(Learner(config, backend, State(initial_weights(config))), batch)
        for backend in (backend_with(form), Backend(torch.device("cpu")))
    )
    torch.testing.assert_close(totals, plain_totals, rtol=1e-5, atol=0)
    assert_tensors_agree(gradients, plain_gradients, 1e-4)


BF16_EPS = torch.finfo(torch.bfloat16).eps


@needs_xla
@pytest.mark.parametrize("name", OWN_FORMS["TpuKernels"])
def test_the_tpus_forms_in_bf16_are_within_its_rounding_of_the_plain_ones_in_fp32(name):
    backend, (operation, shapes) = backend_with("TpuKernels"), OPERATIONS[name]
    backend.precision = "bf16"

    def in_bf16(*inputs):
        activations = 3 if name in ATTENTION else 1  # The others are weights, which stay in fp32.
        with backend.autocast():
            value = operation(backend.kernels, *(x.bfloat16() for x in inputs[:activations]), *inputs[activations:])
        assert value.dtype == torch.bfloat16
        return value.float()

    ours = value_and_gradients(in_bf16, shapes, backend.device)
    errors = list(map(relative_error, ours, value_and_gradients(lambda *x: operation(Kernels(), *x), shapes)))
    assert BF16_EPS / 20 < max(errors) < 2 * BF16_EPS


@needs_xla
@NORM_MODES
@pytest.mark.slow
def test_a_whole_step_of_the_tpus_forms_in_bf16(mode):
    """Without a quantizer, whose choice of a code can turn on a rounding."""
    config = micro(*mode, "model.encoder_layerdrop=0", "model.quantize_targets=false")
    batch, tpu = collate(config, [4000, 2345, 0]), backend_with("TpuKernels")
    tpu.precision = "bf16"
    (totals, gradients), (exact_totals, exact) = (
        totals_and_gradients(Learner(config, backend, State(initial_weights(config))), batch)
        for backend in (tpu, Backend(torch.device("cpu")))
    )
    assert totals[0] == pytest.approx(exact_totals[0], rel=BF16_EPS)
    flat = [torch.cat([gradient.flatten() for gradient in each.values()]) for each in (gradients, exact)]
    assert BF16_EPS / 20 < relative_error(*flat) < 4 * BF16_EPS


WIDE = ["model.encoder_embed_dim=256", "model.encoder_ffn_embed_dim=256", "model.encoder_layerdrop=0"]


@pytest.mark.parametrize("setting", ["train.precision=bf16", "model.checkpoint_activations=true"])
def test_the_cpus_forms_for_wide_models_work_under(setting):
    config = micro(*WIDE, setting)
    batch = collate(config, [4000, 2345, 0])
    ours = open_backend("cpu", config.train)
    (_, gradients), (_, plain) = (
        totals_and_gradients(Learner(config, backend, State(initial_weights(config))), batch)
        for backend in (ours, Backend(torch.device("cpu"), ours.precision))
    )
    flat = [torch.cat([gradient.flatten() for gradient in each.values()]) for each in (gradients, plain)]
    assert relative_error(*flat) < (4 * BF16_EPS if ours.precision == "bf16" else 1e-5)


@pytest.mark.parametrize("frames", range(3, 14))
@pytest.mark.parametrize("name", ["wide conv", "linear"])
def test_the_cpus_products_in_bf16_are_right_for_few_frames(name, frames):
    def in_bf16(*inputs):
        with torch.autocast("cpu", torch.bfloat16):
            return operation(CpuKernels(), *inputs).float()

    operation = OPERATIONS[name][0]
    shapes = [(2, frames, 256), (256, 256) if name == "linear" else (256, 256, 3), (256,)]
    ours, plain = (value_and_gradients(f, shapes) for f in (in_bf16, lambda *x: operation(Kernels(), *x)))
    assert max(map(relative_error, ours, plain)) < 2 * BF16_EPS


def test_recomputing_gelu_does_not_repeat_the_product():
    x, weight = torch.randn(2, 5, 256, requires_grad=True), torch.randn(256, 256, requires_grad=True)
    kernels = CpuKernels()
    with FlopCounterMode(display=False) as counter:
        kernels.after_activation(lambda y: kernels.linear(y, weight, None), x).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * x.numel() * len(weight)


def test_the_folded_group_norm_equals_torchs():
    def folded(windows, weight, gain):
        return torch.bmm(*fold_group_norm(windows, torch.ones(2, 40, dtype=torch.bool), weight, gain))

    def plain(windows, weight, gain):
        return F.group_norm((windows @ weight).transpose(1, 2), len(gain), gain).transpose(1, 2)

    shapes = [(2, 40, 10), (10, 6), (6,)]
    assert_all_agree(value_and_gradients(folded, shapes), value_and_gradients(plain, shapes))
