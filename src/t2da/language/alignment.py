"""Contrastive language-decision pre-training (Eq. 3 to 5)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from t2da.language.settings import LanguageSettings


class Alignment(nn.Module):
    def __init__(self, settings: LanguageSettings, text_size: int, trajectory_size: int) -> None:
        super().__init__()
        self.text_projection = nn.Linear(text_size, settings.joint, bias=False)
        self.decision_projection = nn.Linear(trajectory_size, settings.joint, bias=False)
        self.log_scale = nn.Parameter(torch.tensor(-math.log(settings.temperature)))

    def compute_loss(self, texts: Tensor, trajectories: Tensor, tasks: Tensor) -> Tensor:
        """N pairs of embeddings, (N, W) and (N, Z). Pairs of the same task are not negatives."""
        trajectories = F.normalize(self.decision_projection(trajectories).float(), dim=-1)
        texts = F.normalize(self.text_projection(texts).float(), dim=-1)
        logits = self.log_scale.exp().clamp(max=100) * (trajectories @ texts.T).float()
        targets = torch.arange(len(tasks), device=tasks.device)
        same_task = (tasks[:, None] == tasks) & (targets[:, None] != targets)
        logits = logits.masked_fill(same_task, -math.inf)
        return (F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)) / 2
