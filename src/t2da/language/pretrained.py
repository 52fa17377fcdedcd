"""Load a pretrained text model and its tokenizer, and reject an incomplete download."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from t2da.errors import UserError
from t2da.files import get_writable_directory

MODEL_CLASSES = {"clip": "CLIPTextModel", "t5": "T5EncoderModel", "mt5": "MT5EncoderModel"}
LOAD_ERRORS = (OSError, ValueError, SafetensorError)


@dataclass(frozen=True)
class PretrainedModel:
    tokenizer: Any
    model: Any
    revision: str | None  # the Hugging Face commit hash; None for a local directory

    def hash_vocabulary(self) -> str:
        return hashlib.sha256(json.dumps(self.tokenizer.get_vocab(), sort_keys=True).encode()).hexdigest()


def load_from_hub[T](load: Callable[..., T]) -> T:
    """Call `load` with the options of `from_pretrained` that say where to look."""
    import transformers  # takes seconds, so only when an instruction needs it
    from huggingface_hub import constants

    transformers.logging.set_verbosity_error()  # unused CLIP and T5 weights are expected
    transformers.logging.disable_progress_bar()
    try:
        return load(local_files_only=True)  # a copy on disk first: a machine with no network should not wait
    except UserError:
        raise
    except LOAD_ERRORS:  # this also completes an interrupted download
        return load(cache_dir=get_writable_directory(Path(constants.HF_HUB_CACHE)))


def load_pretrained(source: str, revision: str | None = None) -> PretrainedModel:
    """`source` is a Hugging Face name or a local directory, for which `revision` is ignored."""
    try:
        return load_from_hub(partial(_load_model, source, revision=revision))
    except UserError:
        raise
    except LOAD_ERRORS as error:
        at_revision = f" at revision {revision}" if revision else ""
        raise UserError(
            f"Could not load the text encoder {source!r}{at_revision}: {str(error).strip().splitlines()[0]}\n"
            "Check the name and the connection to huggingface.co. Without one, run "
            "`hf download NAME --local-dir FOLDER` on another machine, copy the directory here, and pass "
            "--text-encoder FOLDER. To use a trained agent, copy it to RUN/agent/text_model."
        ) from error


def _load_model(source: str, **hub_options: Any) -> PretrainedModel:
    import transformers
    from transformers.utils.hub import cached_file, extract_commit_hash

    options = hub_options | {"trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(source, **options)
    if config.model_type not in MODEL_CLASSES and not hasattr(config, "hidden_size"):
        raise UserError(
            f"The text encoder {source!r} has the unsupported model type {config.model_type!r}. "
            "Choose a CLIP, BERT or T5 model."
        )
    config_file = cached_file(source, transformers.CONFIG_NAME, **hub_options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, padding_side="right", **options)
    _check_tokenizer(tokenizer, Path(config_file).parent)
    model_class = getattr(transformers, MODEL_CLASSES.get(config.model_type, "AutoModel"))
    # Instructions are short, and the fused attention's bfloat16 gradient is slow on a CPU.
    model, loading_info = model_class.from_pretrained(
        source, dtype=torch.float32, attn_implementation="eager", output_loading_info=True, **options
    )
    if getattr(model, "pooler", None) is not None:
        model.pooler = None  # unused, and random where the checkpoint has none
    if missing := model.state_dict().keys() & loading_info["missing_keys"]:
        raise OSError(f"it is incomplete, because its checkpoint has no weight {min(missing)}.")
    return PretrainedModel(tokenizer, model, extract_commit_hash(config_file, None))


def _check_tokenizer(tokenizer: Any, directory: Path) -> None:
    """Where vocabulary files are missing, transformers builds a tokenizer of special tokens and no error."""
    file_names = dict(tokenizer.vocab_files_names)
    combined_file = directory / file_names.pop("tokenizer_file", "tokenizer.json")
    missing = [name for name in file_names.values() if not (directory / name).is_file()]
    if missing and not combined_file.is_file():
        raise OSError(f"it is incomplete, because it has neither {combined_file.name} nor {missing[0]}.")
    if tokenizer.get_vocab().keys() <= set(tokenizer.all_special_tokens):
        raise OSError(f"it is incomplete, because its tokenizer has only {len(tokenizer)} special tokens.")
