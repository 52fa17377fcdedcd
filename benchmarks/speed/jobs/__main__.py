"""python -m benchmarks.speed.jobs MODULE:FUNCTION JSON_ARGUMENTS. A generator yields once per input line."""

import json
import sys
from collections.abc import Generator
from importlib import import_module

if __name__ == "__main__":
    responses, sys.stdout = sys.stdout, sys.stderr  # keep the job's own output out of the responses
    module, _, function = sys.argv[1].partition(":")
    result = getattr(import_module(f"{__package__}.{module}"), function)(*json.loads(sys.argv[2]))
    for response in (next(result) for _ in sys.stdin) if isinstance(result, Generator) else [result]:
        print(json.dumps(response), file=responses, flush=True)
