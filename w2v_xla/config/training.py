"""The settings of the optimizer, the loop, checkpoints and health checks."""

from dataclasses import dataclass

from w2v_xla.config.setting import Checks, StrictConfig, setting


@dataclass
class OptimizerConfig(StrictConfig):
    section = "optimizer"

    lr: float = setting(5e-4, "The peak learning rate.")
    warmup_updates: int = setting(32_000, "The rate rises linearly from 0 over this many.")
    decay_updates: int | None = setting(
        None, "The update at which the rate has decayed to `end_lr`.", shown="`train.max_updates`"
    )
    end_lr: float = setting(0.0, "The rate at the end of the decay.")
    power: float = setting(1.0, "Of the polynomial decay.")
    betas: list[float] = setting([0.9, 0.98], "Of Adam.")
    eps: float = setting(1e-6, "Added before the bias correction, as in fairseq's Adam.")
    weight_decay: float = setting(0.01, "Decoupled from the gradients, as in fairseq's Adam.")
    decay_biases_and_norms: bool = setting(
        True, "`false` exempts the parameters of one dimension from `weight_decay`, as data2vec 2.0 Large does."
    )
    clip_norm: float = setting(0.0, "The largest gradient norm. 0 is no limit.")
    ema_decay: float = setting(0.0, "Above 0, keep a moving average of the weights, for `--ema`.")
    shard_state: bool = setting(False, "Under torch_xla, split the moments and the average among the devices.")
    phase_ratio: list[float] | None = setting(
        None,
        "fairseq's three stages, in place of `warmup_updates`, `end_lr` and `power`: the shares of `decay_updates` in "
        "which the rate rises, holds, and falls exponentially.",
    )
    init_lr_scale: float = setting(0.01, "With `phase_ratio`, the first rate over the peak.")
    final_lr_scale: float = setting(0.05, "With `phase_ratio`, the last rate over the peak.")

    def check(self) -> None:
        check = Checks("optimizer.", self)
        if (shares := self.phase_ratio) is not None:
            is_whole = len(shares) == 3 and min(shares) >= 0 and abs(sum(shares) - 1) < 1e-6
            check.that(is_whole, "phase_ratio", "three shares that add up to 1, such as [0.1, 0.4, 0.5]")
        check.within(0, 1, "init_lr_scale", "final_lr_scale")
        check.at_least(0, "lr", "warmup_updates", "decay_updates", "end_lr", "power", "weight_decay", "clip_norm")
        check.positive("eps", "final_lr_scale")
        check.that(len(self.betas) == 2 and all(0 < b < 1 for b in self.betas), "betas", "two numbers between 0 and 1")
        check.that(0 <= self.ema_decay < 1, "ema_decay", "at least 0 and below 1")


@dataclass
class TrainConfig(StrictConfig):
    section = "train"

    seed: int = setting(1, "With the update's number, it fixes clips, crops, masks, negatives and noise.")
    max_updates: int = setting(400_000, "The last update, which is always logged, validated and saved.")
    batch_seconds: float = setting(
        5_600.0, "Audio in an update, over all devices, counting padding. It costs no memory.", limit=1_000_000
    )
    device_batch_seconds: float | None = setting(
        87.5,
        "The audio in a micro-batch; this sets the least memory that a step needs. `null` gives each device an "
        "equal share of the update, and at least one clip.",
        limit=100_000,
    )
    batches_per_step: int | None = setting(
        None,
        "The most micro-batches that a device takes in one step, on a [TPU](tpu.md#larger-steps) or a "
        "[GPU](gpu.md#the-step). It changes the speed and the memory, and on a GPU the draws of attention's dropout.",
        shown="as many as fit a GPU or a TPU; else 1",
    )
    precision: str = setting(
        "auto",
        "`fp32`, `bf16` or `fp16` (with loss scaling, not on XLA). `auto` is bf16 on TPUs and GPUs, fp16 on GPUs "
        "without bf16, and fp32 on CPUs. Weights stay fp32.",
    )
    shard_weights: bool = setting(
        False,
        "[Split](big-models.md) the weights, their gradients, the optimizer's state and the average among the devices. "
        "It implies `optimizer.shard_state`.",
    )
    log_every: int = setting(100, "In updates.")
    validate_every: int = setting(5_000, "In updates. Each validation is preceded by a save.")
    compile: bool | None = setting(
        None,
        "`torch.compile`, or under torch_xla compiling at the start and replaying a graph without tracing it. A run "
        "[checks it](checking.md#a-runs-own-check) first.",
        shown="on for GPUs, TPUs and torch_xla",
    )
    faster_attention: bool = setting(
        True,
        "Use [the Pallas kernel](checking.md#faster-attention) on a TPU, if it is installed, and flash attention on a "
        "[GPU](gpu.md#the-step).",
    )
    profile_at: int | None = setting(
        None, "Capture a [profile](performance.md#measuring-your-own-run) of this update and the two after it."
    )
    on_recompile: str = setting("warn", "Or `error`, for a compilation that no new bucket explains.")
    compile_cache: str | None = setting(
        None,
        "Where `torch.compile` and TorchTPU keep what they compile. TorchTPU also takes `gs://`. torch_xla keeps "
        "nothing.",
        shown="`~/.cache/w2v_xla/inductor`; none for TorchTPU",
    )
    peer_timeout_seconds: float = setting(
        120.0,
        "A process exits after this long without a heartbeat from another, and a silent run's lease on a URL runs out.",
        limit=10**9,
    )
    storage_timeout_seconds: float = setting(
        300.0, "How long [failing storage](long-runs.md#when-storage-fails) is tried again before the run stops."
    )
    wandb_project: str | None = setting(
        None, "Send the metrics to this project of [Weights & Biases](long-runs.md#weights--biases)."
    )

    def check(self) -> None:
        check = Checks("train.", self)
        check.within(0, 2**32 - 1, "seed")
        check.at_least(1, "max_updates", "log_every", "peer_timeout_seconds", "batches_per_step", "profile_at")
        check.at_least(0, "validate_every", "storage_timeout_seconds")
        check.positive("batch_seconds", "device_batch_seconds")
        check.one_of("precision", ("auto", "fp32", "bf16", "fp16"))
        check.one_of("on_recompile", ("warn", "error"))


@dataclass
class CheckpointConfig(StrictConfig):
    section = "checkpoint"

    every_updates: int = setting(5_000, "Save after this many updates. 0 is never.")
    every_minutes: float = setting(30.0, "Save after this much wall time. 0 is never.")
    keep_last: int = setting(3, "How many of the newest are kept.")
    keep_every_updates: int = setting(
        0, "Multiples of this are milestones, which are saved and never removed, even if a resume changes the key."
    )
    keep_updates: list[int] = setting([], "More milestones.")
    keep_best: bool = setting(True, "Keep the [best](long-runs.md#checkpoints) by validation, for `--best`.")

    def check(self) -> None:
        check = Checks("checkpoint.", self)
        check.at_least(0, "every_updates", "every_minutes", "keep_every_updates")
        check.at_least(1, "keep_last")


@dataclass
class HealthConfig(StrictConfig):
    section = "health"

    stop: bool | None = setting(
        None, "Save and stop at a [warning](long-runs.md#health-checks).", shown="only at a collapse"
    )
    collapse_updates: int = setting(500, "How long a collapse of the codebook or the targets lasts before a warning.")
    chance_updates: int = setting(5_000, "The same for a loss at chance, flat predictions, or a CTC head's silence.")
    max_skipped_in_a_row: int = setting(20, "This many non-finite updates in a row always stop the run.")

    def check(self) -> None:
        Checks("health.", self).at_least(1, "collapse_updates", "chance_updates", "max_skipped_in_a_row")
