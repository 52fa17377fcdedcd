"""Reading and planning study files."""

import shutil
from importlib import import_module

import pytest
from manual import ROOT, find_code_block

from t2da.data.task_table import format_table
from t2da.errors import UserError
from t2da.pipeline import settings
from t2da.policies import find_policy
from t2da.study import code_hash
from t2da.study.options import StudyOptions
from t2da.study.paper_data import build_paper_tasks
from t2da.study.plan import build_plan
from t2da.study.runner import StudyRunner
from t2da.study.spec import read_study
from t2da.suites import SUITES
from t2da.training import cache_keys
from t2da.world_model import WorldSettings

BASE = 'suites = "point-robot"\nmethods.T.policy = "transformer"\n'
SHIPPED = [f"table{n}" for n in (1, 2, 3, *range(8, 14))] + [f"figure{n}" for n in range(3, 9)]


@pytest.fixture
def plan(tmp_path):
    def build_from_text(text, **options):
        (tmp_path / "a.toml").write_text(text)
        return build_plan(read_study(tmp_path / "a.toml"), StudyOptions(tmp_path / "out", **options))

    return build_from_text


@pytest.mark.parametrize("preset", ["small", "paper"])
@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_study_plans_without_writing(name, preset, tmp_path):
    study = read_study(ROOT / "studies" / f"{name}.toml")
    description = StudyRunner(study, StudyOptions(tmp_path / "out", preset=preset)).describe_plan()
    assert f"0 of {len(study.cells) * len(study.seeds)} runs are done" in description
    assert all(row in description for row in study.rows)
    assert not list(tmp_path.iterdir())


def test_paper_studies_share_runs(tmp_path):
    names = {}
    for file in ("table1", "table2", "table9", "table11", "table13", "figure3", "figure6", "figure8"):
        jobs = build_plan(read_study(ROOT / "studies" / f"{file}.toml"), StudyOptions(tmp_path)).jobs
        names[file] = {job.name for job in jobs.values()}
    assert len(set.intersection(*names.values())) == 5  # T2DA-T on Point-Robot, at each seed


def test_manual_example_plans(plan):
    assert plan(find_code_block("studies.md", "[[claims]]")).selected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("suites = [", "not valid UTF-8 TOML"),
        ('suites = "point-robot"', "methods: Field required"),
        (BASE.replace("suites", "suite"), "Did you mean 'suites'"),
        (BASE.replace(".policy", ".polcy"), "In methods.T: .*Did you mean 'policy'"),
        (BASE.replace("point-robot", "point_robot"), "Did you mean 'point-robot'"),
        (BASE.replace("transformer", "transfomer"), "T on point-robot: .*Did you mean 'transformer'"),
        (BASE + "seeds = [1, 1]", "seed 1 is listed twice"),
        (BASE + "seeds = [-1]", "seeds.0"),
        (BASE + "seeds = 0", "seeds"),
        (BASE + "seeds = true", "seeds"),
        (
            BASE + 'methods."T a".policy = "reflex"\nvariants = { "" = {}, a = {} }',
            "row 'T a' is listed twice",
        ),
        (BASE + 'methods."T ".policy = "reflex"', "space at an end"),
        (BASE + 'datasets = "expret"', "no dataset 'expret'"),
        (BASE + 'datasets = "../x"', "only letters"),
        (BASE + "variants.long.policy.step = 5", "T long on point-robot: .*'policy.steps'"),
        (BASE + "variants.long.steps = 5", "needs its stage"),
        (BASE + "variants.few.evaluation.episodes = 1", "same for every row"),
        (BASE + "methods.T.settings.collect.episodes = 1", "same for every row"),
        (BASE + 'settings.collect.quality = "expert"', "`datasets` set collect.quality"),
        (BASE + 'show = "retrun"', "Did you mean 'return'"),
        (BASE + 'show = ["return", "total_parameters"]', "separate study"),
        (BASE + 'paper.return.U.point-robot = "1"', "Unknown row 'U'"),
        (BASE + 'paper.return.T.ant-dir = "1"', "Unknown suite"),
        (BASE + 'claims = [{ text = "", rows = "T" }]', "either `beat` or `match`"),
        (BASE + 'claims = [{ text = "", rows = "T", beat = "U" }]', "Unknown row 'U'"),
        ('extends = "a.toml"', "itself extends"),
        ('extends = "b.toml"', "no study file"),
    ],
)
def test_invalid_study_raises_during_planning(plan, text, message):
    with pytest.raises(UserError, match=message):
        plan(text)


@pytest.mark.parametrize(
    "extra", ["seeds = 1_000_000_000_000", 'seeds = 6000\ndatasets = ["mixed", "expert"]', "#" * 1_000_001]
)
def test_oversized_study_is_rejected(plan, extra):
    with pytest.raises(UserError, match=r"10,000|1,000,000"):
        plan(BASE + extra)


def test_only_option_selects_a_subset(plan):
    text = BASE + 'seeds = 3\nmethods."R, small".policy = "reflex"\ndatasets = ["mixed", "expert"]'
    selected = plan(text, only=["method=R, small", "seed=0, 2", "dataset=expert"]).selected
    assert [(cell.row, cell.dataset, seed) for cell, seed in selected] == [
        ("R, small", "expert", seed) for seed in (0, 2)
    ]
    for only, message in (("seed=3", "Unknown seed"), ("methods=T", "'method'"), ("T", "KEY=VALUE")):
        with pytest.raises(UserError, match=message):
            plan(text, only=[only])


def test_later_overrides_win_under_either_policy_name(plan):
    text = BASE + "settings.transformer.steps = 1\nvariants = { a = {}, b = { policy.steps = 2 } }"
    assert [job.settings["policy"]["steps"] for job in plan(text).jobs.values()] == [1, 2]
    jobs = plan(text, settings={"transformer.steps": "3"}).jobs.values()
    assert len({job.name for job in jobs}) == 1  # now the same run, which is made once


def test_runs_with_a_shared_stage_start_apart(plan):
    text = BASE + 'methods.D.policy = "diffuser"\nmethods.W = { policy = "reflex", settings.world.steps = 9 }'
    assert [cell.row for cell, _ in plan(text).selected] == ["T", "W", "D"]


def test_dataset_is_read_from_the_data_directory_or_collected(plan, data, tmp_path):
    directory = tmp_path / "data"
    (directory / "ant-dir").mkdir(parents=True)
    (directory / "ant-dir" / "tasks.csv").write_bytes(format_table(build_paper_tasks("ant-dir"), [""] * 50))
    for name in ("point-robot", "point-robot-medium"):
        (directory / name).symlink_to(data / "point-robot")
    text = BASE.replace('"point-robot"', '["point-robot", "ant-dir", "cheetah-vel"]')
    sources = plan(text + 'datasets = ["mixed", "medium", "expert"]', data=directory).sources
    assert sources["point-robot", "mixed"].path == directory / "point-robot"
    assert sources["point-robot", "medium"].path == directory / "point-robot-medium"
    assert sources["point-robot", "expert"].collection_job.source == directory / "point-robot"
    assert sources["ant-dir", "mixed"].collection_job.source == directory / "ant-dir"
    assert sources["cheetah-vel", "mixed"].collection_job.source is None
    for invalid, message in (
        (tmp_path / "none", "does not exist"),
        (directory / "ant-dir", "one task table"),
    ):
        with pytest.raises(UserError, match=message):
            plan(text, data=invalid)


@pytest.mark.parametrize(
    ("file_name", "data_path"),
    [("log.csv", "log.csv"), ("log.csv", "."), ("point-robot.csv", "."), ("point-robot-mixed.csv", ".")],
)
def test_csv_log_is_accepted_as_data(plan, csv_log, tmp_path, file_name, data_path):
    directory = tmp_path / "data"
    directory.mkdir()
    shutil.copy(csv_log, directory / file_name)
    (source,) = plan(BASE, data=directory / data_path).sources.values()
    (expected,) = plan(BASE, data=csv_log).sources.values()
    assert (source.digest, source.collection_job) == (expected.digest, None)


def test_single_dataset_requires_a_single_column(plan, data):
    text, table = BASE + 'datasets = ["mixed", "expert"]', data / "point-robot" / "tasks.csv"
    for path in (table, table.parent):
        with pytest.raises(UserError, match=r"one dataset, .* point-robot/mixed, point-robot/expert"):
            plan(text, data=path)
        assert plan(text, data=path, only=["dataset=expert"]).sources["point-robot", "expert"].path == path


def test_task_table_without_data_is_collected_for(plan, tmp_path):
    table = tmp_path / "goals.csv"
    table.write_bytes(format_table(build_paper_tasks("point-robot"), [""] * 50))
    sources = plan(BASE + 'datasets = ["mixed", "expert"]', data=table).sources
    assert [source.collection_job.source for source in sources.values()] == [table, table]


def test_two_files_for_one_dataset_are_rejected(plan, tmp_path):
    for name in ("point-robot.csv", "point-robot.npz"):
        (tmp_path / name).touch()
    with pytest.raises(UserError, match=r"both point-robot\.csv and point-robot\.npz"):
        plan(BASE, data=tmp_path)


def get_job_names(plan):
    """Of the only run, and of its collection job."""
    (job,), (source,) = plan.jobs.values(), plan.sources.values()
    return job.name, source.collection_job.name


def test_source_edit_renames_only_the_jobs_that_it_can_affect(plan, tmp_path, monkeypatch):
    root = shutil.copytree(cache_keys.ROOT, tmp_path / "t2da", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(cache_keys, "ROOT", root)
    expected_changes = {
        **dict.fromkeys(("cli", "serve", "report", "study", "export"), (False, False)),
        **dict.fromkeys(("policies", "language", "evaluation", "pipeline"), (True, False)),
        **dict.fromkeys(("collect", "suites"), (True, True)),
    }
    for package, expected in expected_changes.items():
        before = get_job_names(plan(BASE))
        (root / package / "added.py").write_text("VALUE = 1\n")
        after = get_job_names(plan(BASE))
        assert (after[0] != before[0], after[1] != before[1]) == expected, package


def test_new_setting_changes_job_names_only_when_overridden(plan, monkeypatch):
    class ExtendedSettings(WorldSettings):
        added: int = 1

    names = get_job_names(plan(BASE))
    monkeypatch.setitem(settings.SECTIONS, "world", ExtendedSettings)
    assert get_job_names(plan(BASE)) == get_job_names(plan(BASE + "settings.world.added = 1")) == names
    assert get_job_names(plan(BASE + "settings.world.added = 2"))[0] != names[0]


def test_plugin_edit_renames_only_its_own_jobs(plan, tmp_path, monkeypatch):
    source = "from t2da.policies.mlp import MlpPolicy\nclass Plugin(MlpPolicy): ...\n"
    (path := tmp_path / "study_plugin.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    policies = {"transformer": find_policy("transformer"), "reflex": import_module("study_plugin").Plugin}
    monkeypatch.setattr(code_hash, "find_policy", policies.get)
    text = BASE + 'methods.P.policy = "reflex"'
    before = [job.name for job in plan(text).jobs.values()]
    path.write_text(source + "VALUE = 1\n")
    assert [job.name in before for job in plan(text).jobs.values()] == [True, False]


def test_built_in_suites_share_one_code_hash():
    assert len({code_hash.hash_run_code(suite, "transformer") for suite in SUITES}) == 1
