"""Hashes of the source code that a job's result depends on."""

import hashlib
import json
from pkgutil import iter_modules
from typing import Any

import t2da
from t2da.pipeline.collect import SOURCES as COLLECTOR_PACKAGES
from t2da.policies import find_policy
from t2da.suites import find_suite
from t2da.training.cache_keys import hash_class_source, hash_source

# These cannot change a run's metrics. Any other module counts, so a new one is covered by default.
UNRELATED_MODULES = ("__main__", "cli", "export", "report", "serve", "study")


def hash_run_code(suite: str, policy: str) -> str:
    """The hash of t2da, then "-" and a hash for a suite or policy that is a plug-in."""
    paths = [
        module.name if module.ispkg else f"{module.name}.py"
        for module in iter_modules(t2da.__path__)
        if module.name not in UNRELATED_MODULES
    ]
    return _add_plugin_hashes(hash_source(*paths), suite, find_policy(policy))


def hash_collector_code(suite: str) -> str:
    return _add_plugin_hashes(hash_source(*COLLECTOR_PACKAGES), suite)


def _add_plugin_hashes(source_hash: str, suite_name: str, *definitions: object) -> str:
    suite = find_suite(suite_name)
    definitions += (suite.simulator, suite.task_sampler.sample_params)
    plugins = {hash_class_source(item) for item in definitions if not item.__module__.startswith("t2da.")}
    return "-".join(map(hash_values, [source_hash, *sorted(plugins)]))


def hash_values(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:10]
