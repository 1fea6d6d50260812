"""Lists a corpus as an earlier release did, so that its runs go on with their clips. Import only from here."""

from w2v_xla.data.upgrade.release_1 import list_as_release_1, recover_release_1, was_ignored
from w2v_xla.data.upgrade.release_2 import list_as_release_2, was_misread
from w2v_xla.data.upgrade.release_3 import use_release_3_rules

__all__ = [
    "list_as_release_1",
    "list_as_release_2",
    "recover_release_1",
    "use_release_3_rules",
    "was_ignored",
    "was_misread",
]
