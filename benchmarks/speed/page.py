"""Write the stored results between the markers of docs/speed.md."""

import json
import re
from importlib import import_module
from pathlib import Path
from types import ModuleType

from benchmarks.markdown import format_table, replace_sections
from benchmarks.speed.runner import ROOT

PAGE, RESULTS = ROOT / "docs" / "speed.md", ROOT / "benchmarks" / "results" / "speed"
# The page has a marker for each part, in the order in which they run.
# Each module has ONE_THREAD, run_benchmark, format_tables and, if it has a peer, format_summary.
# REQUIRED_OPTION names an option that it is skipped without, and with IS_OPTIONAL it only runs if named.
PARTS: dict[str, ModuleType] = {
    name: import_module(f"benchmarks.speed.{name}")
    for name in re.findall(r"<!-- (\w+) -->", PAGE.read_text())
    if name != "peers"
}


def render_page(text: str, results: Path) -> str:
    sections, summary = dict.fromkeys(PARTS, "Not measured yet."), []
    for name, part in PARTS.items():
        if (path := results / f"{name}.json").exists():
            stored = json.loads(path.read_text())
            sections[name] = "\n\n".join([*part.format_tables(stored["measured"]), f"{stored['machine']}."])
            summary += part.format_summary(stored["measured"]) if hasattr(part, "format_summary") else []
    sections["peers"] = format_table(("Work", "t2da", "Peer", "Ratio", "Aim"), summary)
    return replace_sections(text, sections)
