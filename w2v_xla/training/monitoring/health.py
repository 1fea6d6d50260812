"""Tells from the logged values when a run has gone wrong."""

from collections.abc import Mapping

from w2v_xla.config.training import HealthConfig
from w2v_xla.objectives.base import Alarm, Metrics

_SKIPPED = "skipped"


class Health:
    def __init__(self, config: HealthConfig, alarms: list[Alarm], streaks: Mapping[str, int]):
        self.config, self.alarms = config, alarms
        # For how many updates in a row each alarm has lasted. Checkpoints hold these.
        self.streaks = {name: streaks.get(name, 0) for name in (*(alarm.name for alarm in alarms), _SKIPPED)}
        self.too_many_skipped = self.must_stop = False

    def count_update(self, applied: bool) -> None:
        self.streaks[_SKIPPED] = 0 if applied else self.streaks[_SKIPPED] + 1
        self.too_many_skipped |= self.streaks[_SKIPPED] >= self.config.max_skipped_in_a_row

    def skipped_message(self) -> str:
        return (
            f"{self.config.max_skipped_in_a_row} updates in a row had an infinite or NaN gradient and were "
            "skipped. Run again with a lower optimizer.lr, with optimizer.clip_norm=10, or with train.precision=fp32."
        )

    def check(self, metrics: Metrics, updates: int) -> list[str]:
        """Returns the warnings for a log line that covers `updates`. One repeats each time its patience runs out."""
        if metrics["loss"] is None:
            return []
        warnings = []
        for alarm in self.alarms:
            streak = self.streaks[alarm.name] + updates if alarm.condition(metrics) else 0
            if streak >= alarm.patience:
                warnings.append(alarm.warning(metrics, streak))
                self.must_stop |= alarm.is_final if self.config.stop is None else self.config.stop
                streak = 0
            self.streaks[alarm.name] = streak
        return warnings
