"""The instruction encoder, psi, in PyTorch: maps an instruction to its task embedding."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from t2da.instructions.encoder import BaseEncoder, EmbeddingLayout, NetworkOutputs
from t2da.instructions.number_parser import MaskedInstruction
from t2da.instructions.vocabulary import Token
from t2da.language.backbone import BackboneOutput, TextBackbone
from t2da.language.recurrent import RecurrentEncoder
from t2da.language.settings import LanguageSettings
from t2da.language.slot_filling import RoleClassifier
from t2da.language.tagger import Tagger


class InstructionEncoder(nn.Module, BaseEncoder):
    pooled_mean: Tensor
    wording_mean: Tensor
    wording_scale: Tensor

    def __init__(self, settings: LanguageSettings, backbone: TextBackbone, layout: EmbeddingLayout) -> None:
        super().__init__()
        self.settings, self.backbone, self.layout = settings, backbone, layout
        self.has_quantities = settings.quantities
        width, is_causal = backbone.width, backbone.is_clip
        if layout.recurrent:
            backbone.replace_transformer()
            width, is_causal = RecurrentEncoder.output_size, False
        self.roles = RoleClassifier(width, layout.slots, is_causal) if layout.slots.size else None
        self.regression = (
            nn.Linear(backbone.width, layout.wording) if settings.regress and layout.wording else None
        )
        self.tagger: Tagger | None = None  # the weights of an InstructionParser, if the agent has one
        self.register_buffer("pooled_mean", torch.zeros(backbone.width))
        self.register_buffer("wording_mean", torch.zeros(layout.wording))
        self.register_buffer("wording_scale", torch.ones(()))

    def center_pooled(self, encoded: BackboneOutput) -> Tensor:
        """(B, W). Embeddings of one template are nearly parallel, so their mean is subtracted."""
        return encoded.pooled - self.pooled_mean

    def embed_text(self, encoded: BackboneOutput) -> Tensor:
        """(B, layout.wording), before standardization."""
        return self.regression(self.center_pooled(encoded)).float() if self.regression else encoded.pooled

    def standardize_wording(self, encoded: BackboneOutput) -> Tensor:
        return (self.embed_text(encoded) - self.wording_mean) / self.wording_scale

    @torch.no_grad()
    def run_networks(self, instructions: Sequence[MaskedInstruction]) -> NetworkOutputs:
        encoded, outputs = self.run_backbone(instructions), {}
        if self.layout.wording:
            outputs["wording"] = self.standardize_wording(encoded)
        if self.roles:
            outputs["slot_scores"], outputs["conversion_scores"] = self.roles(encoded, instructions)
        return NetworkOutputs(**{name: output.cpu().numpy() for name, output in outputs.items()})

    @torch.no_grad()
    def run_tagger(self, tokens: Sequence[Token]) -> np.ndarray:
        assert self.tagger is not None
        return self.tagger([tokens], self.backbone)[0].cpu().numpy()

    def embed_pretrained(self, texts: Sequence[str]) -> np.ndarray:
        return self.backbone.embed_pretrained(texts).cpu().numpy()

    def count_tokens(self, word: str) -> int:
        return len(self.backbone.tokenizer.tokenize(word))

    def run_backbone(self, instructions: Sequence[MaskedInstruction]) -> BackboneOutput:
        """Masked instructions repeat, so each distinct one passes through the backbone once."""
        rows_by_text: dict[str, int] = {}
        rows = [
            rows_by_text.setdefault(self.get_input_text(masked), len(rows_by_text)) for masked in instructions
        ]
        encoded = self.backbone(list(rows_by_text))
        index = torch.tensor(rows, device=encoded.pooled.device)
        return BackboneOutput(
            *(field.index_select(0, index) for field in (encoded.pooled, encoded.hidden, encoded.spans))
        )

    def compute_embeddings(self, instructions: Sequence[MaskedInstruction]) -> Tensor:
        """(B, D) task embeddings on the encoder's device."""
        vectors = np.stack([result.vector for result in self.encode_masked(instructions)])
        return torch.from_numpy(vectors).to(self.pooled_mean.device)

    def fit_standardization(self, instructions: Sequence[MaskedInstruction]) -> None:
        """Fit the text embedding's mean and scale on `instructions`. Call once, after alignment."""
        if self.layout.wording:
            wording = self.compute_embeddings(instructions)
            wording = wording[:, self.layout.slots.size :][:, : self.layout.wording]
            self.wording_mean.copy_(wording.mean(0))
            std = float((wording - self.wording_mean).square().mean().sqrt())
            self.wording_scale.fill_(std if std > 1e-4 else 1.0).div_(self.settings.embedding_weight)

    def get_trainable_state(self) -> dict[str, Tensor]:
        """The state dict without the frozen weights of the base model."""
        trained = {name for name, weight in self.named_parameters() if weight.requires_grad}
        state = self.state_dict()
        return {name: state[name] for name in state if name in trained or not name.startswith("backbone.")}
