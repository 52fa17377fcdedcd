import math
import string

import numpy as np
import pytest
import torch
from transformers import (
    CLIPConfig,
    CLIPModel,
    CLIPTextConfig,
    CLIPTextModel,
    CLIPTokenizer,
    T5Config,
    T5EncoderModel,
)

from t2da.errors import UserError
from t2da.language.alignment import Alignment
from t2da.language.backbone import TextBackbone
from t2da.language.settings import LanguageSettings
from t2da.language.training import load_backbone, train_language
from t2da.training.trainer import Trainer


def write_clip(directory, **text):
    """A whole CLIP, vision tower included, as the published one is stored."""
    letters = string.ascii_lowercase + string.digits + string.punctuation
    pieces = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    ids = {"vocab_size": len(pieces), "bos_token_id": len(pieces) - 2, "eos_token_id": len(pieces) - 1}
    tiny = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    if text:
        CLIPTextModel(CLIPTextConfig(**ids | text)).save_pretrained(directory)
    else:
        CLIPModel(CLIPConfig(text_config=tiny | ids, vision_config=tiny)).save_pretrained(directory)
    CLIPTokenizer(vocab={piece: i for i, piece in enumerate(pieces)}, merges=[]).save_pretrained(directory)
    return directory


@pytest.fixture(params=["bert", "clip", "t5"])
def encoder(request, tiny_bert, tmp_path):
    torch.manual_seed(0)
    if request.param == "t5":
        T5EncoderModel(
            T5Config(vocab_size=200, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2)
        ).save_pretrained(tmp_path)
        for file in tiny_bert.glob("tokenizer*"):
            (tmp_path / file.name).write_bytes(file.read_bytes())
    return str(
        {"bert": lambda: tiny_bert, "clip": lambda: write_clip(tmp_path), "t5": lambda: tmp_path}[
            request.param
        ]()
    )


def test_contrastive_loss_matches_equations_3_to_5():
    alignment = Alignment(LanguageSettings(joint=3, temperature=0.5), 3, 3)
    torch.nn.init.eye_(alignment.text_projection.weight)
    torch.nn.init.eye_(alignment.decision_projection.weight)
    texts, trajectory_embeddings, tasks = *np.random.default_rng(0).normal(size=(2, 4, 3)), [0, 0, 1, 2]

    def compute_weight(i, j):
        return math.exp(
            2
            * trajectory_embeddings[i]
            @ texts[j]
            / np.linalg.norm(trajectory_embeddings[i])
            / np.linalg.norm(texts[j])
        )

    expected = 0
    for k in range(4):
        candidates = [i for i in range(4) if i == k or tasks[i] != tasks[k]]
        expected -= math.log(compute_weight(k, k) / sum(compute_weight(k, i) for i in candidates)) / 8
        expected -= math.log(compute_weight(k, k) / sum(compute_weight(i, k) for i in candidates)) / 8
    loss = alignment.compute_loss(
        torch.tensor(texts).float(), torch.tensor(trajectory_embeddings).float(), torch.tensor(tasks)
    )
    assert loss.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("tuning", "regress"), [("lora", False), ("lora", True), ("full", False)])
def test_alignment_matches_trajectory_embedding_geometry(encoder, tuning, regress):
    instructions = [["go left"], ["go right"], ["move up"], ["move down"]]
    trajectory_embeddings = torch.tensor([[1.0, 0], [-1, 0], [1, 0], [-1, 0]])[
        :, None
    ]  # unlike the text similarity
    settings = LanguageSettings(
        encoder=encoder,
        tuning=tuning,
        regress=regress,
        weight_decay=0,
        steps=60,
        learning_rate=1e-2,
        warmup=0,
        bfloat16=False,
    )
    backbone = load_backbone(instructions, settings, Trainer())
    vectors = train_language(
        instructions, [[]] * 4, trajectory_embeddings, backbone, settings, Trainer()
    ).embeddings
    assert (torch.cdist(vectors, vectors) + 99 * torch.eye(4)).argmin(1).tolist() == [2, 3, 0, 1]


def test_backbone_ignores_padding(encoder):
    backbone = TextBackbone(LanguageSettings(encoder=encoder)).eval()
    alone, batched = backbone(["go left"]).pooled[0], backbone(["go left", "please move to the goal"]).pooled
    torch.testing.assert_close(alone, batched[0], atol=1e-5, rtol=0)
    assert not torch.allclose(alone, batched[1], atol=1e-3)


def test_clip_lora_has_paper_parameter_counts(tmp_path):
    backbone = TextBackbone(LanguageSettings(encoder=str(write_clip(tmp_path, vocab_size=49408))))
    assert sum(weight.numel() for weight in backbone.parameters() if weight.requires_grad) == 589_824
    assert sum(weight.numel() for weight in backbone.parameters()) == 63_755_776


def test_missing_model_error_names_the_option(tmp_path):
    with pytest.raises(UserError, match="--text-encoder FOLDER"):
        TextBackbone(LanguageSettings(encoder=str(tmp_path)))


def test_unknown_tokens_fail_before_training(tiny_bert):
    with pytest.raises(UserError, match="multilingual"):
        load_backbone([["向左走"], ["向右走"]], LanguageSettings(encoder=str(tiny_bert)), Trainer())


def test_bfloat16_pass_matches_float32_and_preserves_base_model(encoder):
    backbone, texts = TextBackbone(LanguageSettings(encoder=encoder)), ["go left", "please move up"]
    exact = backbone.eval()(texts).pooled
    with torch.autocast("cpu", torch.bfloat16):
        reduced = backbone.train()(texts).pooled
    reduced.square().sum().backward()
    torch.testing.assert_close(reduced, exact, atol=0.1, rtol=0)
    assert any(weight.grad.any() for weight in backbone.parameters() if weight.requires_grad)
    assert backbone.eval()(texts).pooled.equal(exact)


def test_learning_rate_is_capped_by_encoder_size(tiny_bert):
    def train_embeddings(rate):
        task_instructions, settings = (
            [["go left"], ["go right"], ["go up"]],
            {"steps": 3, "warmup": 0, "learning_rate": rate},
        )
        settings = LanguageSettings(encoder=str(tiny_bert), **settings)
        backbone = load_backbone(task_instructions, settings, Trainer())
        return train_language(
            task_instructions, [[]] * 3, torch.eye(3)[:, None], backbone, settings, Trainer()
        ).embeddings

    max_rate = 16 / (32 * 2)
    assert train_embeddings(max_rate).equal(train_embeddings(4 * max_rate))
    assert not train_embeddings(max_rate).equal(train_embeddings(max_rate / 2))
