import os
import shutil
from pathlib import Path

import pytest

from benchmarks import processes
from w2v_xla.backends.select import has_tpu
from w2v_xla.plan.tpu import OFFLINE_ENVIRONMENT
from w2v_xla.versions import installed_version

# What the hardware tests run in. Every other test stays on the CPU and off the network.
REAL_ENVIRONMENT = dict(os.environ)
os.environ |= {key: OFFLINE_ENVIRONMENT[key] for key in OFFLINE_ENVIRONMENT if key != "LIBTPU_INIT_ARGS"}
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "OMP_NUM_THREADS": "1", **processes.QUICK_COMPILE}
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
os.environ |= {"WANDB_X_DISABLE_STATS": "true", "WANDB_X_DISABLE_META": "true"}  # These look for cloud hardware.
os.environ.pop("W2V_DATA", None)
if not has_tpu():
    REAL_ENVIRONMENT = dict(os.environ)

# The distribution that shows that an environment can run the tests with each marker.
MARKER_DISTRIBUTIONS = {"xla": "torch_xla", "torch_tpu": "xla-cpu-pjrt", "libtpu": "libtpu"}


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="report every skipped test or module as a failure")


def pytest_collection_modifyitems(config, items):
    """Deselect the tests whose markers name a distribution or a program that this environment lacks."""
    unavailable_markers = {marker for marker, name in MARKER_DISTRIBUTIONS.items() if not installed_version(name)}

    def is_unavailable(marker):
        return marker.name in unavailable_markers or (marker.name == "program" and not shutil.which(*marker.args))

    deselected = {item for item in items if any(map(is_unavailable, item.iter_markers()))}
    config.hook.pytest_deselected(items=list(deselected))
    items[:] = [item for item in items if item not in deselected]
    items.sort(key=lambda item: item.path.name != "test_walkthrough.py")  # The longest test would otherwise end alone.


def apply_fail_on_skip(config, report):
    if config.getoption("--fail-on-skip") and report.skipped and not hasattr(report, "wasxfail"):
        path, line, reason = report.longrepr
        report.outcome, report.longrepr = "failed", f"{path}:{line}: {reason} (--fail-on-skip is set)"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return apply_fail_on_skip(item.config, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return apply_fail_on_skip(collector.config, (yield))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    import torch

    torch.set_num_threads(1)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("W2V_FAIRSEQ_ENV", str(cache / "w2v_xla/fairseq-env"))
    os.environ.setdefault("W2V_TORCH_TPU_ENV", str(cache / "w2v_xla/torch-tpu-env"))
    os.environ.setdefault("HF_HOME", str(cache / "huggingface"))
    os.environ.setdefault("PIP_CACHE_DIR", str(cache / "pip"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def speech():
    if not os.environ.get("W2V_SPEECH_DIR"):
        pytest.skip("needs real speech: set W2V_SPEECH_DIR (see docs/development.md)")
    return Path(os.environ["W2V_SPEECH_DIR"])


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A folder of 24 short clips of unequal length."""
    from tests.helpers import write_corpus

    return write_corpus(tmp_path_factory.mktemp("corpus"), 24)


@pytest.fixture(scope="session")
def valid_corpus(tmp_path_factory):
    from tests.helpers import write_corpus

    return write_corpus(tmp_path_factory.mktemp("valid"), 7, seed=1)


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory, corpus, valid_corpus):
    """A finished run with averaged weights. Tests must not change it."""
    from tests.helpers import run_config
    from w2v_xla import train

    run_dir = tmp_path_factory.mktemp("trained") / "run"
    train(run_config(corpus, run_dir, f"data.valid={valid_corpus}", "optimizer.ema_decay=0.5"))
    return run_dir


@pytest.fixture(scope="session")
def transcribed(tmp_path_factory, corpus, valid_corpus):
    """A folder with train.jsonl and valid.jsonl, of those two."""
    from tests.helpers import made_up_texts, write_jsonl

    folder = tmp_path_factory.mktemp("transcribed")
    write_jsonl(folder / "train.jsonl", corpus, made_up_texts(24))
    write_jsonl(folder / "valid.jsonl", valid_corpus, made_up_texts(7, seed=1))
    return folder


@pytest.fixture(scope="session")
def recogniser(tmp_path_factory, transcribed, trained_run):
    """A finished CTC run, so short that its head still writes many letters. Tests must not change it."""
    from tests.helpers import ctc_config
    from w2v_xla import train

    run_dir = tmp_path_factory.mktemp("recogniser") / "run"
    settings = (f"init_from={trained_run}", "train.validate_every=2", "optimizer.ema_decay=0.5")
    train(ctc_config(transcribed, run_dir, *settings))
    return run_dir


@pytest.fixture(scope="session")
def lettered_run(tmp_path_factory, transcribed):
    from tests.helpers import ctc_config
    from tests.spoken import FRAMES, SYMBOLS
    from w2v_xla import train

    config = ctc_config(transcribed, tmp_path_factory.mktemp("lettered") / "run", *FRAMES, "train.max_updates=3")
    config.ctc.alphabet = SYMBOLS
    return train(config).run_dir


@pytest.fixture
def listener(lettered_run, monkeypatch):
    """A recogniser that hears what `tests.spoken.record` wrote."""
    from tests.spoken import read_off_the_samples
    from w2v_xla.inference.model import PretrainedModel

    monkeypatch.setattr(PretrainedModel, "_forward", read_off_the_samples)
    return lettered_run


@pytest.fixture(scope="session")
def fairseq_python():
    return processes.fairseq_python()


@pytest.fixture(scope="session")
def s3_server():
    from benchmarks.loopback_s3 import loopback_s3

    with loopback_s3("speech") as server:
        yield server


@pytest.fixture
def s3(s3_server):
    """It has the bucket s3://speech."""
    yield s3_server
    s3_server.fault, s3_server.scope = None, ""


@pytest.fixture
def xla_counters():
    from w2v_xla.backends import open_backend
    from w2v_xla.config import TrainConfig

    backend = open_backend("xla", TrainConfig())
    import torch_xla.debug.metrics as xla_metrics

    backend.wait()
    xla_metrics.clear_all()
    yield backend.compiler.counters
    xla_metrics.clear_all()  # They are the process's, and a planted fallback would show in the next test's metrics.


@pytest.fixture
def flash_on_the_cpu():
    """Gives the borders of each call so far."""
    from benchmarks.flash_stand_in import standing_in

    with standing_in() as calls:
        yield calls
