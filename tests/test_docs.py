"""The manual's quick examples, generated tables and links."""

import re
import runpy
from contextlib import chdir

import numpy as np
from manual import ROOT, find_code_block


def test_stage_example_runs(tmp_path, tiny_bert):
    from support import make_point_robot_dataset

    from t2da.data.writer import write_dataset

    write_dataset(make_point_robot_dataset(tasks=4, episodes=2), tmp_path / "data")
    text = find_code_block("python.md", "train_world_model").replace(
        "LanguageSettings(", f"LanguageSettings(encoder={str(tiny_bert)!r}, "
    )
    (tmp_path / "stages.py").write_text(text)
    with chdir(tmp_path):
        assert runpy.run_path("stages.py")["policy"].dimensions.task_size == 2


def test_dataset_examples_give_same_steps(tmp_path):
    o, a, r = np.arange(12.0).reshape(4, 3), np.linspace(-1, 1, 4)[:, None], -np.arange(4.0)
    (tmp_path / "logs").mkdir()
    rows = [",".join(map(str, [0, "Go left", *row])) for row in np.c_[o, a, r]]
    (tmp_path / "logs/log.csv").write_text(
        "\n".join(["episode,instruction,x,speed_x,speed_y,force,reward", *rows])
    )
    names = {"o": o, "a": a, "r": r, "numbers": [0] * 4, "captions": ["Go left"] * 4}
    imports, _, *ways = find_code_block("data.md", "from_arrays").replace(", ...]", "]").splitlines()
    for way in ways:
        with chdir(tmp_path):
            exec(f"{imports}\n{way}", names)
        dataset = names.pop("dataset")
        assert dataset.tasks[0].instruction == "Go left"
        np.testing.assert_allclose(dataset.episodes.observations[:4], o)
        np.testing.assert_allclose(dataset.episodes.actions, a, atol=1e-6)


def test_generated_tables_match_result_files():
    from benchmarks import results_page
    from benchmarks.speed import page as speed_page

    results, speed = results_page.PAGE.read_text(), speed_page.PAGE.read_text()
    assert results_page.replace_sections(results, results_page.build_sections()) == results
    assert speed_page.render_page(speed, speed_page.RESULTS) == speed


def test_links_and_named_files_exist():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
