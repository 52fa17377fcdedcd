"""Continue a saved agent's policy on new data, without losing the instructions that the data lacks."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from t2da.agent import Agent
from t2da.agent.inference_model import InferenceModel
from t2da.agent.instruction_processor import InstructionProcessor
from t2da.agent.metadata import AgentMetadata
from t2da.data.batch import Batch
from t2da.data.dataset import Dataset
from t2da.data.processors import Normalizer
from t2da.data.trajectory_buffer import TrajectoryBuffer
from t2da.errors import UserError
from t2da.pipeline.distillation import generate_teacher_episodes
from t2da.pipeline.policy_training import PreparedPolicyData, copy_weights
from t2da.policies.base import Policy, PolicyDimensions
from t2da.policies.dataset import PolicyDataset, TaskEmbeddings
from t2da.policies.mlp import MlpPolicy
from t2da.policies.return_conditioning import ReturnConditions
from t2da.policies.transformer import TransformerPolicy
from t2da.training.progress import console
from t2da.training.trainer import Trainer
from t2da.training.updaters import Losses, TrainingSettings

DISTILLATION_RATE_FRACTION = 0.3  # of policy.learning_rate


@dataclass(frozen=True)
class FineTuner:
    initial: Agent
    metadata: AgentMetadata  # the agent's, with the new words and the refitted parser
    retained: list[int]  # the indices of its instructions that the new data lacks
    retained_embeddings: Tensor  # (len(retained), D) in the extended layout
    has_new_values: bool  # whether the new instructions extend the range of a quantity

    def align_conditions(self, prepared: PreparedPolicyData) -> PreparedPolicyData:
        """Rescale the return conditions so that the new data's target is the initial agent's."""
        old, new = self.initial.metadata, prepared.conditions
        scale = old.condition_per_reward / new.per_reward if new.per_reward else 1.0
        values = (new.values - new.start) * scale + old.condition_start
        conditions = ReturnConditions(values, old.condition_start, old.condition_per_reward)
        return replace(prepared, dataset=replace(prepared.dataset, conditions=values), conditions=conditions)

    def make_agent_builder(
        self, data: Dataset, embeddings: TaskEmbeddings, normalizer: Normalizer, settings: TrainingSettings
    ) -> Callable[[Policy], Agent]:
        """The agents have the retained instructions, then those of `data`."""
        retained = [self.metadata.instructions[index] for index in self.retained]
        instructions = (*retained, *(task.instruction for task in data.tasks))
        metadata = self.metadata.model_copy(
            update={"instructions": instructions, "policy_settings": settings.model_dump()}
            | {"fingerprint": "", "verdict": None}
        )
        values = torch.cat([self.retained_embeddings, embeddings.primary])
        processor = InstructionProcessor(metadata, values, lambda: self.initial.instruction_processor.encoder)
        return lambda policy: Agent(
            InferenceModel(metadata, normalizer, copy.deepcopy(policy).eval()), processor
        )

    def train_policy(
        self,
        settings: TrainingSettings,
        dataset: PolicyDataset,
        trainer: Trainer,
        callback: Callable[[Policy], Mapping[str, float]] | None = None,
        initial_policy: Policy | None = None,
    ) -> Policy:
        """`initial_policy` is an earlier result of this method, to continue instead of the agent's."""
        with trainer.fork_rng("policy"):
            source, dimensions = self.initial.inference_model.policy, PolicyDimensions.from_dataset(dataset)
            policy, new_weights = extend_policy(source, settings, dimensions)
        policy.to(trainer.device).fit_statistics(dataset)
        if initial_policy:
            copy_weights(initial_policy, policy)
        evaluate = (lambda: callback(policy.eval())) if callback else None
        if not self.retained:
            policy.run_training(dataset, trainer, evaluate)
        elif new_weights and not self.has_new_values and self._can_isolate(dataset):
            console.print("Training only the weights of the new words.")
            policy.settings = settings.model_copy(
                update={"weight_decay": 0.0, "optimizer": "adamw"}
            )  # elementwise
            for name, weight in policy.named_parameters():
                weight.requires_grad_(name in new_weights)
                if name in new_weights:
                    weight.register_hook(new_weights[name].to(weight.device).mul)
            policy.run_training(dataset, trainer, evaluate)
        else:
            console.print(f"Distilling the initial agent on its {len(self.retained)} other instructions.")
            self._train_with_distillation(policy, dataset, trainer, evaluate)
        return policy.eval()

    def _can_isolate(self, dataset: PolicyDataset) -> bool:
        """Whether every task of `dataset` has a new word, and the normalized units are unchanged."""
        old, new = self.initial.inference_model.normalizer, dataset.buffer.normalizer
        names = "observation_mean", "observation_scale", "action_low", "action_high"
        new_words = dataset.embeddings.values[:, self.initial.metadata.task_size :]
        return bool((new_words > 0.5).any(1).all()) and all(
            torch.equal(old.get_buffer(name), new.get_buffer(name)) for name in names
        )

    def _train_with_distillation(
        self,
        policy: Policy,
        dataset: PolicyDataset,
        trainer: Trainer,
        callback: Callable[[], Mapping[str, float]] | None,
    ) -> None:
        if type(policy).run_training is not Policy.run_training:
            raise UserError(
                f"The policy {self.initial.metadata.policy} has its own training loop, so it cannot be "
                f"distilled. Add logs of {self.initial.metadata.instructions[self.retained[0]]!r} and the "
                "initial agent's other instructions to the data."
            )
        teacher_embeddings = self.initial.instruction_processor.task_embeddings[self.retained]
        with trainer.fork_rng("distillation"):
            episodes, conditions = generate_teacher_episodes(self.initial, teacher_embeddings, dataset.buffer)
        buffer = TrajectoryBuffer(episodes, dataset.buffer.normalizer)
        distilled = PolicyDataset(buffer, TaskEmbeddings.from_matrix(self.retained_embeddings), conditions)

        def sample_batches() -> tuple[Batch, Batch]:
            return policy.sample_batch(dataset), policy.sample_batch(distilled)

        def compute_loss(batches: tuple[Batch, Batch]) -> Losses:
            logged, teacher = (policy(batch)["loss"] for batch in batches)
            return {"loss": logged + teacher, "logged": logged, "distillation": teacher}

        rate = DISTILLATION_RATE_FRACTION * policy.settings.learning_rate
        settings = policy.settings.model_copy(update={"learning_rate": rate})
        trainer.fit_model("policy", policy, sample_batches, settings, callback, compute_loss)


def extend_policy(
    source: Policy, settings: TrainingSettings, dimensions: PolicyDimensions
) -> tuple[Policy, dict[str, Tensor]]:
    """A copy of `source` for task embeddings with more word features, and a mask of each new weight.

    It acts as `source` does. The masked weights have no effect while the new features are zero.
    """
    old = source.dimensions
    dimensions = replace(dimensions, episode_steps=old.episode_steps, image_backbone=old.image_backbone)
    policy, sources, masks = type(source)(settings, dimensions), source.state_dict(), dict[str, Tensor]()
    # Its shapes show which weights have a row for each word.
    larger = replace(dimensions, task_size=dimensions.task_size + 1, word_count=dimensions.word_count + 1)
    added = dimensions.word_count - old.word_count
    probe = type(source)(settings, larger if added else dimensions).state_dict()
    for name, target in policy.state_dict().items():
        has_words = probe[name].shape != target.shape
        if name not in sources:  # of a new modulation
            target.zero_()
            masks |= {name: torch.ones_like(target)} if has_words else {}
            continue
        weight, is_new = sources[name].cpu(), torch.zeros_like(target, dtype=torch.bool)
        for axis in (axis for axis, size in enumerate(weight.shape) if size != target.shape[axis]):
            word_count = added * has_words
            # A layer's input starts with the task embedding. A modulation's channels end it, but for
            # the MLP's condition. Their weights start at random, and the channels at zero.
            words = min(old.task_size, weight.shape[axis])
            channel_count = target.shape[axis] - weight.shape[axis] - word_count
            channels = target.shape[axis] - channel_count - isinstance(source, MlpPolicy)
            target.narrow(axis, words, word_count).zero_()
            is_new.narrow(axis, words, word_count).fill_(True)
            is_new.narrow(axis, channels, channel_count).fill_(True)
            masks[name] = is_new.float()
        target.masked_scatter_(~is_new, weight)
    if added and not old.word_count and isinstance(policy, MlpPolicy | TransformerPolicy):
        size = policy.observation_encoder.output_size  # their modulation replaces the observation
        policy.modulation.shared.weight.detach()[:size, :size] = torch.eye(size)
    return policy, masks
