"""The exported text networks, in onnxruntime."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from t2da.instructions.encoder import BaseEncoder, NetworkOutputs, check_token_count
from t2da.instructions.number_parser import MaskedInstruction
from t2da.instructions.roles import build_number_inputs
from t2da.instructions.tagger_inputs import PADDING, build_tagger_inputs
from t2da.instructions.vocabulary import Token
from t2da.runtime import export_format
from t2da.runtime.export_format import ENCODER_FILE, PRETRAINED_FILE, TAGGER_FILE, Files, TextMetadata
from t2da.runtime.onnx_backend import create_session

LAYER_NORM_EPSILON = 1e-5  # PyTorch's default

type Feed = dict[str, np.ndarray]


class OnnxEncoder(BaseEncoder):
    """The graphs have no batch axis, so instructions run one at a time, without padding."""

    def __init__(self, metadata: TextMetadata, files: Files, threads: int = 1) -> None:
        from tokenizers import Tokenizer

        self.layout, self.has_quantities = metadata.spec.layout, metadata.spec.has_quantities
        self._max_tokens = metadata.max_tokens
        self._tokenizer = Tokenizer.from_buffer(files[export_format.TOKENIZER_FILE])
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._token_embeddings = parse_array(files[export_format.TOKEN_EMBEDDINGS_FILE])
        self._sessions = {
            name: create_session(files[name], name, threads)
            for name in (ENCODER_FILE, TAGGER_FILE, PRETRAINED_FILE)
            if name in files
        }

    def run_networks(self, instructions: Sequence[MaskedInstruction]) -> NetworkOutputs:
        session, rows = self._sessions[ENCODER_FILE], []
        names = [output.name for output in session.get_outputs()]
        for masked in instructions:
            feed = self.build_token_feed(self.get_input_text(masked))
            if self.layout.slots.size:
                # The graph needs at least one number, so the last row is padding.
                numbers = build_number_inputs([masked], self.layout.slots)._asdict()
                feed |= {name: np.insert(array, len(array), 0, axis=0) for name, array in numbers.items()}
            outputs = zip(names, session.run(None, feed), strict=True)
            rows.append([array if name == "wording" else array[:-1] for name, array in outputs])
        return NetworkOutputs(**dict(zip(names, map(np.concatenate, zip(*rows, strict=True)), strict=True)))

    def run_tagger(self, tokens: Sequence[Token]) -> np.ndarray:
        phrases, indices = build_tagger_inputs([tokens])
        feed = {"phrase_embeddings": np.stack(list(map(self._embed_phrase, phrases))), "indices": indices[0]}
        return self._sessions[TAGGER_FILE].run(None, feed)[0][:-PADDING]

    def embed_pretrained(self, texts: Sequence[str]) -> np.ndarray:
        session = self._sessions[PRETRAINED_FILE]
        return np.concatenate([session.run(None, self.build_token_feed(text))[0] for text in texts])

    def count_tokens(self, word: str) -> int:
        return len(self._tokenizer.encode(word, add_special_tokens=False))

    def build_token_feed(self, text: str) -> Feed:
        encoding = self._tokenizer.encode(text)
        check_token_count(text, len(encoding), self._max_tokens)
        tokens, spans = np.array(encoding.ids, np.int64), np.array(encoding.offsets, np.int64)
        return {"tokens": tokens, "token_embeddings": self._token_embeddings[tokens], "spans": spans}

    def _embed_phrase(self, phrase: str) -> np.ndarray:
        """As `TextBackbone.embed_phrases`. A phrase without tokens, such as a control character, is zero."""
        tokens = self._tokenizer.encode(phrase, add_special_tokens=False).ids
        mean = self._token_embeddings[tokens].sum(0) / max(len(tokens), 1)
        return (mean - mean.mean()) / np.sqrt(mean.var() + LAYER_NORM_EPSILON)


def parse_array(content: bytes) -> Any:
    return np.load(io.BytesIO(content), allow_pickle=False)
