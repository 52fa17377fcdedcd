"""Plug-ins that subclass `Suite` import this module first, so it reports how to upgrade them."""

from t2da.suites.removed_hooks import SUITE_HOOKS, describe_replacements

raise ImportError(
    "t2da.suites.suite was removed. Import from t2da.suites, where number is get_float_param, and build a "
    f"Suite from components instead of subclassing it: {describe_replacements(SUITE_HOOKS)}"
)
