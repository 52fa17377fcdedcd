"""A pretrained text encoder (CLIP, BERT or T5), ready for LoRA or full fine-tuning."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from t2da.errors import UserError
from t2da.instructions.encoder import batch_by_length, check_token_count
from t2da.language.pretrained import load_pretrained
from t2da.language.recurrent import RecurrentEncoder, insert_random_tokens
from t2da.language.settings import LanguageSettings
from t2da.training.checkpoint import compute_checksum

# The query, key and value layers of CLIP, BERT, T5 and DistilBERT.
LORA_TARGETS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q", "k", "v"),
    ("q_lin", "k_lin", "v_lin"),
)
PHRASE_CACHE_SIZE = 2**15
PADDING_MULTIPLE = 4  # tokens
# Adam's step changes a model's output in proportion to its width and depth. At three times this, BERT's
# embeddings collapse to one point.
RATE_TIMES_SIZE = 16.0


@dataclass(frozen=True)
class BackboneOutput:
    pooled: Tensor  # (B, W)
    hidden: Tensor  # (B, L, W)
    spans: Tensor  # (B, L, 2) each token's characters


class TextBackbone(nn.Module):
    def __init__(
        self, settings: LanguageSettings, source: str | None = None, revision: str | None = None
    ) -> None:
        """`source` is where to find the model that the settings name, if it has moved."""
        super().__init__()
        loaded = load_pretrained(source or settings.encoder, revision)
        self.tokenizer, self.model = loaded.tokenizer, loaded.model
        self.revision, self.vocabulary_hash = loaded.revision, loaded.hash_vocabulary()
        config = self.model.config
        self.width: int = config.hidden_size
        self.max_learning_rate: float = RATE_TIMES_SIZE / (config.hidden_size * config.num_hidden_layers)
        self.is_clip = config.model_type.startswith("clip")
        self.max_tokens = min(
            self.tokenizer.model_max_length, getattr(config, "max_position_embeddings", 512)
        )
        # A slice of every weight is enough to detect a different model under the same name.
        self.fingerprint = compute_checksum(
            {str(i): w.flatten()[:64] for i, w in enumerate(self.model.parameters())}
        )
        self.has_lora = settings.tuning == "lora"
        if self.has_lora:
            self.model = _add_lora(self.model, settings)
        self.recurrent: RecurrentEncoder | None = None

    def replace_transformer(self) -> None:
        """Compute hidden states with a new LSTM from now on. Only the frozen word embeddings stay in use."""
        self.model = (self.model.unload() if self.has_lora else self.model).requires_grad_(False)
        self.has_lora, self.recurrent = False, RecurrentEncoder(self.width)

    def forward(self, texts: Sequence[str]) -> BackboneOutput:
        # The CPU's kernels are compiled for each new shape, so training rounds lengths up.
        rounded = self.training and self.max_tokens % PADDING_MULTIPLE == 0
        padding = {"padding": True, "pad_to_multiple_of": PADDING_MULTIPLE if rounded else None}
        batch = self.tokenizer(list(texts), **padding, return_offsets_mapping=True, verbose=False)
        device = next(self.model.parameters()).device
        tokens, mask, spans = (
            torch.from_numpy(np.array(batch[key], np.int64)).to(device)
            for key in ("input_ids", "attention_mask", "offset_mapping")
        )
        if tokens.shape[1] > self.max_tokens:
            longest = int(mask.sum(1).argmax())
            check_token_count(texts[longest], int(mask[longest].sum()), self.max_tokens)
        if self.recurrent and self.training:
            tokens, mask, spans = insert_random_tokens(tokens, mask, spans, self.tokenizer.vocab_size)
        with self._use_bfloat16_weights() if torch.is_autocast_enabled(device.type) else nullcontext():
            return self.encode_tokens(tokens, mask, spans)

    def encode_tokens(self, tokens: Tensor, mask: Tensor, spans: Tensor) -> BackboneOutput:
        """`forward` after tokenization. The ONNX export traces it."""
        if self.recurrent:
            hidden = self.recurrent(self.model.get_input_embeddings()(tokens), mask)
            return BackboneOutput(hidden[:, 0], hidden, spans)
        output = self.model(input_ids=tokens, attention_mask=mask)
        hidden = output.last_hidden_state.float()
        mean = (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return BackboneOutput(output.pooler_output.float() if self.is_clip else mean, hidden, spans)

    @cached_property
    def _bfloat16_weights(self) -> list[tuple[nn.Module, str, nn.Parameter]]:
        """Each frozen weight's owner and name, and its copy in bfloat16."""
        return [
            (owner, name, nn.Parameter(weight.bfloat16(), requires_grad=False))
            for owner in self.model.modules()
            for name, weight in owner.named_parameters(recurse=False)
            if not weight.requires_grad
        ]

    @contextmanager
    def _use_bfloat16_weights(self) -> Iterator[None]:
        """Autocast alone would convert the frozen weights, and every layer's input, again in each step."""
        originals = [(owner, name, getattr(owner, name)) for owner, name, _ in self._bfloat16_weights]
        for entry in self._bfloat16_weights:
            setattr(*entry)
        try:
            yield
        finally:
            for entry in originals:
                setattr(*entry)

    def train(self, mode: bool = True) -> "TextBackbone":
        """The base model's own dropout stays off: it did not help on validation tasks."""
        super().train(False)
        self.training = mode
        for name, module in self.named_modules():
            if name.endswith("lora_dropout") or module is self.recurrent:
                module.train(mode)
        return self

    def disable_lora(self) -> AbstractContextManager[Any]:
        return self.model.disable_adapter() if self.has_lora else nullcontext()

    @torch.no_grad()
    def embed_pretrained(self, texts: Sequence[str]) -> Tensor:
        """(B, W) pooled states with LoRA switched off. After full tuning only the tuned ones exist."""
        with self.disable_lora():
            pooled: dict[str, Tensor] = {}
            for batch in batch_by_length(list(dict.fromkeys(texts)), len):
                pooled |= zip(batch, self(batch).pooled, strict=True)
        return torch.stack([pooled[text] for text in texts])

    @torch.no_grad()
    def embed_phrases(self, phrases: Sequence[str]) -> Tensor:
        """(B, W) each phrase's mean input embedding, normalized. No transformer layer runs."""
        table = self.model.get_input_embeddings().weight
        token_ids = [self._tokenize_phrase(phrase) for phrase in phrases]
        offsets = torch.tensor([0, *accumulate(map(len, token_ids[:-1]))], device=table.device)
        means = F.embedding_bag(offsets.new_tensor(list(chain(*token_ids))), table, offsets)
        return F.layer_norm(means, means.shape[1:])

    @cached_property
    def _tokenize_phrase(self) -> Callable[[str], list[int]]:
        return lru_cache(PHRASE_CACHE_SIZE)(partial(self.tokenizer.encode, add_special_tokens=False))

    def save_base(self, directory: Path) -> None:
        self.tokenizer.save_pretrained(directory)
        base = self.model.get_base_model() if self.has_lora else self.model
        weights = {n.replace(".base_layer", ""): w for n, w in base.state_dict().items() if "lora_" not in n}
        base.save_pretrained(directory, state_dict=weights)


def _add_lora(model: Any, settings: LanguageSettings) -> Any:
    import peft

    names = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    targets = next((list(group) for group in LORA_TARGETS if names.issuperset(group)), None)
    if targets is None:
        raise UserError(
            f"{settings.encoder!r} is not a CLIP, BERT or T5 model, so LoRA has no layers to adapt. "
            "Choose another encoder, or pass --set language.tuning=full."
        )
    rank = settings.rank
    config = peft.LoraConfig(
        r=rank, lora_alpha=2 * rank, lora_dropout=settings.dropout, target_modules=targets
    )
    adapted = peft.get_peft_model(model, config)
    for layer in adapted.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.cast_input_dtype_enabled = False  # under autocast, to float32 and straight back
    return adapted
