"""Train the instruction encoder (Algorithm 2), with the roles of numbers where quantities are on."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil
from random import Random

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from t2da.instructions.encoder import EmbeddingLayout, preprocess_instruction
from t2da.instructions.parser import InstructionParser
from t2da.language.alignment import Alignment
from t2da.language.backbone import BackboneOutput, TextBackbone
from t2da.language.corpus import build_corpus, validate_instructions
from t2da.language.encoder import InstructionEncoder
from t2da.language.parser_training import train_parser
from t2da.language.settings import LanguageSettings
from t2da.language.slot_labeling import LabeledInstruction
from t2da.training.trainer import Trainer
from t2da.training.updaters import Losses, StateDict

ORIGINAL_FRACTION = 0.1  # minimum fraction of the corpus that is the dataset's instructions
EMBEDDINGS_PER_TASK = 12
MAX_EMBEDDINGS = 4096  # bounds each pass through the text model, apart from one instruction for each task
MAX_SAMPLE_SIZE = 512  # for a mean embedding
LENGTH_BUCKET_COUNT = 8
REGRESSION_WEIGHT = 10.0
MIN_DIVERSE_TEMPLATES = 1000  # with fewer, there is less to learn
FEW_TEMPLATES_STEP_FRACTION = 0.35
ROLE_STEP_FRACTION, ROLE_BATCH_FRACTION = 3 / 4, 2 / 3  # without the contrastive loss
# The LSTM starts from random weights, so it needs more samples and a higher rate than LoRA.
RECURRENT_BATCH_FACTOR = 2
RECURRENT_OPTIMIZER = {"learning_rate": 1e-2, "weight_decay": 0.05, "bfloat16": False}

TaskInstructions = Sequence[Sequence[str]]  # one entry per task


@dataclass(frozen=True)
class TrainedLanguage:
    encoder: InstructionEncoder
    parser: InstructionParser | None  # None if refusal is disabled
    embeddings: Tensor  # (V, D) embeddings of some instructions of each task, the primary one first
    embedding_tasks: Tensor  # (V,)
    pretrained: Tensor | None  # (tasks, W) embeddings before any training; None for very many tasks


class LanguageStage:
    """The stage's modules, corpus and loss, which joint training adds to those of other stages."""

    def __init__(
        self,
        task_instructions: TaskInstructions,
        extra_instructions: TaskInstructions,
        trajectory_embeddings: Tensor,
        backbone: TextBackbone,
        settings: LanguageSettings,
        trainer: Trainer,
    ) -> None:
        self.trainer, self.rng, self.task_instructions = trainer, Random(trainer.seed), task_instructions
        templates = {
            re.sub(r"[^a-z]", "", text.lower())
            for texts in (*task_instructions, *extra_instructions)
            for text in texts
        }
        self.is_diverse = len(templates) >= MIN_DIVERSE_TEMPLATES
        with trainer.fork_rng("language"):
            self.pretrained = _embed_for_plots(task_instructions, backbone)
            self.corpus = corpus = build_corpus(
                task_instructions, extra_instructions, trajectory_embeddings, backbone, settings, self.rng
            )
            layout, originals = corpus.layout, corpus.originals
            self.encoder = encoder = InstructionEncoder(settings, backbone, layout).to(trainer.device)
            self.alignment = Alignment(settings, backbone.width, trajectory_embeddings.shape[2]).to(
                trainer.device
            )
            self.alignment.requires_grad_(layout.wording > 0)
            if layout.wording:
                texts = [encoder.get_input_text(instruction.masked) for instruction in _subsample(originals)]
                encoder.pooled_mean.copy_(backbone.embed_pretrained(texts).mean(0))
        self.module = nn.ModuleList([encoder, self.alignment])
        pool = _oversample_originals(originals, corpus.generated + corpus.paraphrases)
        self.pool = sorted(pool, key=lambda instruction: len(re.findall(r"\w+|\S", instruction.masked.text)))
        self.settings = _adapt_settings(settings, layout, self.is_diverse, backbone.max_learning_rate)

    def sample_batch(self) -> tuple[list[LabeledInstruction], BackboneOutput]:
        batch = _sample_examples(self.pool, self.settings.batch, by_length=not self.encoder.layout.wording)
        return batch, self.encoder.run_backbone([instruction.masked for instruction in batch])

    def compute_loss(
        self,
        batch: Sequence[LabeledInstruction],
        encoded: BackboneOutput,
        embed_tasks: Callable[[Tensor], Tensor],
    ) -> Losses:
        """`embed_tasks` maps (B,) task indices to (B, Z) trajectory embeddings."""
        encoder = self.encoder
        losses = {"roles": encoder.roles.compute_loss(encoded, batch)} if encoder.roles else {}
        if encoder.layout.wording:
            tasks = torch.tensor([instruction.task for instruction in batch], device=self.trainer.device)
            targets = embed_tasks(tasks)
            losses["contrastive"] = self.alignment.compute_loss(
                encoder.center_pooled(encoded), targets, tasks
            )
            if self.settings.regress:  # preserves distances between tasks
                losses["regression"] = REGRESSION_WEIGHT * F.mse_loss(encoder.embed_text(encoded), targets)
        return losses | {"loss": torch.stack(list(losses.values())).sum()}

    def finish_training(self) -> TrainedLanguage:
        """Call it once, after training."""
        encoder, corpus = self.encoder, self.corpus
        instructions = corpus.originals + corpus.generated + corpus.paraphrases
        complete = [item for item in instructions if not corpus.layout.slots.find_omitted(item.roles)]
        # Without a text embedding, all instructions of a task have the same task embedding.
        count = min(EMBEDDINGS_PER_TASK, max(MAX_EMBEDDINGS // len(self.task_instructions), 1))
        retained = _take_per_task(complete, count if encoder.layout.wording else 1)
        with self.trainer.fork_rng("vectors"):
            encoder.fit_standardization([item.masked for item in _subsample(retained, MAX_EMBEDDINGS)])
            embeddings = _embed_examples(retained, encoder)
        has_parser = self.settings.refusal and self.settings.quantities
        parser = train_parser(corpus, encoder, self.trainer) if has_parser else None
        return TrainedLanguage(encoder, parser, pretrained=self.pretrained, **embeddings)


def train_language(
    task_instructions: TaskInstructions,
    extra_instructions: TaskInstructions,
    trajectory_embeddings: Tensor,
    backbone: TextBackbone,
    settings: LanguageSettings,
    trainer: Trainer,
) -> TrainedLanguage:
    """The first three arguments have one entry per task. `trajectory_embeddings` is (tasks, n, Z)."""
    trajectory_embeddings = trajectory_embeddings - trajectory_embeddings.mean((0, 1))
    trajectory_embeddings = trajectory_embeddings / trajectory_embeddings.square().mean().sqrt().clamp(
        min=1e-6
    )
    stage = LanguageStage(
        task_instructions, extra_instructions, trajectory_embeddings, backbone, settings, trainer
    )

    def embed_tasks(tasks: Tensor) -> Tensor:
        return trajectory_embeddings[tasks, torch.randint_like(tasks, trajectory_embeddings.shape[1])]

    def compute_loss(batch: tuple[list[LabeledInstruction], BackboneOutput]) -> Losses:
        return stage.compute_loss(*batch, embed_tasks)

    trainer.fit_model("language", stage.module, stage.sample_batch, stage.settings, compute_loss=compute_loss)
    return stage.finish_training()


def build_frozen_language(
    task_instructions: TaskInstructions,
    extra_instructions: TaskInstructions,
    backbone: TextBackbone,
    settings: LanguageSettings,
    trainer: Trainer,
) -> TrainedLanguage:
    """Use the standardized pretrained embeddings, without training."""
    originals, generated = (
        [
            LabeledInstruction(task, preprocess_instruction(text, settings.quantities), ())
            for task, texts in enumerate(source)
            for text in texts
        ]
        for source in (task_instructions, extra_instructions[: len(task_instructions)])
    )
    encoder = (
        InstructionEncoder(settings, backbone, EmbeddingLayout(wording=backbone.width))
        .to(trainer.device)
        .eval()
    )
    retained = sorted(_oversample_originals(originals, generated), key=lambda instruction: instruction.task)
    with trainer.fork_rng("vectors"):
        encoder.fit_standardization([instruction.masked for instruction in _subsample(retained)])
        pretrained = _embed_for_plots(task_instructions, backbone)
    embeddings = trainer.load_or_compute_result(
        "captions", lambda: _embed_examples(retained, encoder)
    )  # slow for large corpora
    return TrainedLanguage(encoder, None, pretrained=pretrained, **embeddings)


def load_backbone(
    task_instructions: TaskInstructions, settings: LanguageSettings, trainer: Trainer
) -> TextBackbone:
    """Separate from training, so that an invalid encoder or instruction fails before any stage runs."""
    with trainer.fork_rng("backbone"):
        backbone = TextBackbone(settings).to(trainer.device).eval()
    validate_instructions(
        [instruction for instructions in task_instructions for instruction in instructions],
        backbone,
        settings,
    )
    return backbone


def _adapt_settings(
    settings: LanguageSettings, layout: EmbeddingLayout, is_diverse: bool, max_learning_rate: float
) -> LanguageSettings:
    """The budget and the optimizer for what this corpus leaves to learn."""
    steps, batch = settings.steps, settings.batch
    if settings.quantities and not is_diverse:
        steps = max(round(FEW_TEMPLATES_STEP_FRACTION * steps), 1)
    elif not layout.wording:
        steps, batch = ceil(ROLE_STEP_FRACTION * steps), ceil(ROLE_BATCH_FRACTION * batch)
    if layout.recurrent:
        update = {"steps": steps, "batch": RECURRENT_BATCH_FACTOR * settings.batch}
        return settings.model_copy(update=update | RECURRENT_OPTIMIZER)
    rate = min(settings.learning_rate, max_learning_rate)
    return settings.model_copy(update={"steps": steps, "batch": batch, "learning_rate": rate})


def _sample_examples(
    pool: Sequence[LabeledInstruction], count: int, by_length: bool
) -> list[LabeledInstruction]:
    """`pool` is sorted by length. A batch from one length bucket has little padding."""
    if not by_length or len(pool) < 4 * LENGTH_BUCKET_COUNT * count:
        return [pool[index] for index in torch.randperm(len(pool))[:count].tolist()]
    bucket_size = len(pool) // LENGTH_BUCKET_COUNT
    start = bucket_size * int(torch.randint(LENGTH_BUCKET_COUNT, ()))
    return [pool[start + index] for index in torch.randint(bucket_size, (count,)).tolist()]


def _take_per_task(instructions: Sequence[LabeledInstruction], count: int) -> list[LabeledInstruction]:
    groups: dict[int, list[LabeledInstruction]] = {}
    for instruction in instructions:
        groups.setdefault(instruction.task, []).append(instruction)
    return [instruction for task in sorted(groups) for instruction in groups[task][:count]]


def _oversample_originals(
    originals: list[LabeledInstruction], generated: list[LabeledInstruction]
) -> list[LabeledInstruction]:
    return originals * max(round(ORIGINAL_FRACTION * len(generated) / len(originals)), 1) + generated


def _subsample[T](items: Sequence[T], max_count: int = MAX_SAMPLE_SIZE) -> Sequence[T]:
    return items[:: len(items) // max_count + 1]


def _embed_for_plots(task_instructions: TaskInstructions, backbone: TextBackbone) -> Tensor | None:
    texts = [instructions[0] for instructions in task_instructions]
    return backbone.embed_pretrained(texts) if len(texts) <= MAX_EMBEDDINGS else None


def _embed_examples(instructions: Sequence[LabeledInstruction], encoder: InstructionEncoder) -> StateDict:
    """The `embeddings` and `embedding_tasks` fields of TrainedLanguage."""
    vectors = encoder.compute_embeddings([instruction.masked for instruction in instructions])
    tasks = torch.tensor([instruction.task for instruction in instructions], device=vectors.device)
    return {"embeddings": vectors, "embedding_tasks": tasks}
