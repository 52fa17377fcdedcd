"""Incomplete, mismatched and unsupported text models."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file
from support import SMOKE_SETTINGS, make_point_robot_dataset, merge_settings
from transformers import BertTokenizer, SiglipConfig

import t2da
from t2da.agent.serialization import bundle_text_model
from t2da.language.pretrained import load_pretrained

NAME, REVISION = "tests/tiny-bert", "a" * 40
SETTINGS = merge_settings(SMOKE_SETTINGS, evaluation={"report": False})


@pytest.fixture
def snapshot(tmp_path, tiny_bert, monkeypatch):
    """The directory of NAME in an offline Hugging Face cache."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub/models--tests--tiny-bert"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(REVISION)
    return shutil.copytree(tiny_bert, repository / "snapshots" / REVISION)


def train_agent(output_directory):
    data = make_point_robot_dataset(tasks=3, episodes=2)
    return t2da.train(data, output_directory, suite="point-robot", text_encoder=NAME, settings=SETTINGS)


def test_a_missing_vocabulary_file_is_named(snapshot):
    (snapshot / "tokenizer.json").unlink()
    with pytest.raises(t2da.UserError, match=rf"{NAME}.*incomplete.*tokenizer\.json"):
        load_pretrained(NAME)


def test_a_tokenizer_of_special_tokens_is_rejected(snapshot):
    BertTokenizer().save_pretrained(snapshot)
    with pytest.raises(t2da.UserError, match="only 5 special tokens"):
        load_pretrained(NAME)


def test_missing_and_truncated_weights_are_rejected(snapshot):
    file = snapshot / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items() if "layer.1" not in name}
    save_file(weights, file, {"format": "pt"})
    with pytest.raises(t2da.UserError, match=r"no weight encoder\.layer\.1"):
        load_pretrained(NAME)
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(t2da.UserError, match=f"Could not load the text encoder '{NAME}'"):
        load_pretrained(NAME)


def test_an_unsupported_model_type_is_named(tmp_path):
    SiglipConfig().save_pretrained(tmp_path)
    with pytest.raises(t2da.UserError, match="unsupported model type 'siglip'"):
        load_pretrained(str(tmp_path))


def test_an_agent_loads_its_own_revision_and_rejects_another_vocabulary(snapshot, tmp_path):
    run = tmp_path / "run"
    expected = train_agent(run).embed("go left", force=True)
    newer = shutil.copytree(snapshot, snapshot.with_name("b" * 40))
    (snapshot.parents[1] / "refs/main").write_text(newer.name)
    tokenizer = json.loads((newer / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["left"], vocabulary["right"] = vocabulary["right"], vocabulary["left"]
    (newer / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert (t2da.load(run).embed("go left", force=True) == expected).all()

    bundle = bundle_text_model(run)
    shutil.rmtree(snapshot)
    assert (t2da.load(run).embed("go left", force=True) == expected).all()
    shutil.copy(newer / "tokenizer.json", bundle)
    with pytest.raises(t2da.UserError, match=r"text_model is not the .* vocabulary differs"):
        t2da.load(run).embed("go left", force=True)
    shutil.rmtree(bundle)
    with pytest.raises(t2da.UserError, match=f"'{NAME}' at revision {REVISION}"):
        t2da.load(run).embed("go left", force=True)


def test_an_unwritable_cache_does_not_stop_a_run(snapshot, tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()  # unlike a permission bit, this also stops root
    monkeypatch.setenv("T2DA_CACHE", str(tmp_path / "file/cache"))
    train_agent(tmp_path / "run")
    assert (tmp_path / "run/results.json").is_file()
    assert capsys.readouterr().err.count("is not writable") == 1
