"""A small recurrent network that marks the tokens that make an instruction something other than a command."""

from collections.abc import Sequence
from random import Random

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from t2da.instructions.tagger_inputs import PADDING, build_tagger_inputs
from t2da.instructions.vocabulary import Token, TokenType
from t2da.language.backbone import TextBackbone
from t2da.language.tagger_examples import Example, ExampleSampler
from t2da.training.trainer import Trainer
from t2da.training.updaters import Losses, TrainingSettings

WIDTH = 64
TRAINING = TrainingSettings(steps=500, batch=64, learning_rate=1e-2, warmup=10, weight_decay=0.05)


class Tagger(nn.Module):
    """Its input is each token's type and the text encoder's frozen word embedding of it."""

    def __init__(self, text_width: int) -> None:
        super().__init__()
        self.word_projection = nn.Sequential(nn.Dropout(0.1), nn.Linear(text_width, WIDTH))
        self.type_embedding = nn.Embedding(len(TokenType) + 1, WIDTH)  # the last one is a boundary
        self.recurrent = nn.LSTM(WIDTH, WIDTH, batch_first=True, bidirectional=True)
        self.head = nn.Sequential(nn.Linear(3 * WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))

    def forward(self, instructions: Sequence[Sequence[Token]], backbone: TextBackbone) -> Tensor:
        """(B, L) logits, which are -inf beyond each instruction's length."""
        phrases, indices = build_tagger_inputs(instructions)
        embeddings = backbone.embed_phrases(phrases)
        return self.score_tokens(embeddings, torch.from_numpy(indices).to(embeddings.device))[:, :-PADDING]

    def score_tokens(self, phrase_embeddings: Tensor, indices: Tensor) -> Tensor:
        """The logits for the output of `build_tagger_inputs`, with its padding. The ONNX export traces it."""
        words = F.pad(self.word_projection(phrase_embeddings), (0, 0, 1, 0))
        word_indices, type_indices = indices.unbind(2)
        inputs = F.embedding(word_indices + 1, words) + self.type_embedding(type_indices)
        logits = self.head(torch.cat([inputs, self.recurrent(inputs)[0]], 2))[..., 0]
        return logits.masked_fill(word_indices < 0, -torch.inf)

    def compute_loss(self, examples: Sequence[Example], backbone: TextBackbone) -> Losses:
        """Every token of a paraphrase must score low, and at least one suspect of a negative high."""
        logits = self([example.tokens for example in examples], backbone)
        suspects = pad_sequence([torch.tensor(example.suspects) for example in examples], batch_first=True)
        suspects = suspects.to(logits.device)
        is_negative = suspects.any(1)
        scores = logits.masked_fill(is_negative[:, None] & ~suspects, -torch.inf).logsumexp(1)
        return {"loss": F.binary_cross_entropy_with_logits(scores, is_negative.float())}


def train_tagger(
    tagger: Tagger, sampler: ExampleSampler, backbone: TextBackbone, max_steps: int, trainer: Trainer
) -> None:
    settings = TRAINING.model_copy(update={"steps": min(TRAINING.steps, max_steps)})

    def sample_batch() -> list[Example]:
        rng = Random(int(torch.randint(2**62, ())))  # a checkpoint restores torch's generator
        return [example for _ in range(settings.batch // 2) for example in sampler.sample_pair(rng)]

    trainer.fit_model(
        "refusal",
        tagger,
        sample_batch,
        settings,
        compute_loss=lambda batch: tagger.compute_loss(batch, backbone),
    )
