"""A pretrained DINOv2 or ResNet, as a map of spatial features."""

from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from t2da.errors import UserError
from t2da.language.pretrained import LOAD_ERRORS, load_from_hub
from t2da.policies.base import BackboneMetadata
from t2da.training.checkpoint import compute_checksum

MODEL_CLASSES = {"dinov2": "Dinov2Model", "resnet": "ResNetModel"}
HYPERPARAMETERS = (
    *("model_type", "hidden_act", "embedding_size", "hidden_sizes", "depths", "layer_type"),
    *("downsample_in_first_stage", "downsample_in_bottleneck", "hidden_size", "num_hidden_layers"),
    *("num_attention_heads", "mlp_ratio", "layer_norm_eps", "image_size", "patch_size", "qkv_bias"),
    *("use_swiglu_ffn", "use_mask_token"),
)
# The last stage is dropped: at its stride of 32, a frame of 96 pixels would have 3 x 3 positions.
RESNET_STAGES, RESNET_STRIDE = 3, 16
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class ImageBackbone(nn.Module):
    """It stays in eval mode, because batch statistics of a few scenes would replace the pretrained ones."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, metadata: BackboneMetadata) -> None:
        super().__init__()
        self.model, self.metadata = model.eval(), metadata
        config = metadata.config
        self.is_resnet = config["model_type"] == "resnet"
        self.stride: int = RESNET_STRIDE if self.is_resnet else config["patch_size"]
        self.channels: int = config["hidden_sizes"][-1] if self.is_resnet else config["hidden_size"]
        for name, values in (("mean", IMAGENET_MEAN), ("std", IMAGENET_STD)):
            self.register_buffer(name, 255 * torch.tensor(values), persistent=False)

    @classmethod
    def from_pretrained(cls, source: str) -> Self:
        """`source` is a Hugging Face name or a local directory."""
        directory = Path(source).expanduser()
        try:
            return cls(*load_from_hub(partial(_load_model, str(directory) if directory.is_dir() else source)))
        except UserError:
            raise
        except LOAD_ERRORS as error:
            raise UserError(
                f"Could not load policy.image_encoder={source}: {str(error).strip().splitlines()[0]}\n"
                "Check the name and the connection to huggingface.co, or pass a local directory."
            ) from error

    @classmethod
    def from_metadata(cls, metadata: BackboneMetadata) -> Self:
        """With random weights, which an agent's replace. Nothing is downloaded."""
        model_class = _get_model_class(metadata.config["model_type"], metadata.name)
        return cls(
            model_class(model_class.config_class(**_select_hyperparameters(metadata.config))), metadata
        )

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def get_map_size(self, frame_size: tuple[int, int]) -> tuple[int, int]:
        return -(-frame_size[0] // self.stride), -(-frame_size[1] // self.stride)

    def forward(self, frames: Tensor) -> Tensor:
        """uint8 (N, H, W, 3) -> (N, rows, columns, channels). Frames are padded to whole patches."""
        height, width = frames.shape[1:3]
        rows, columns = self.get_map_size((height, width))
        padding = 0, columns * self.stride - width, 0, rows * self.stride - height
        pixels = F.pad(((frames.float() - self.mean) / self.std).permute(0, 3, 1, 2), padding)
        hidden = self.model(pixel_values=pixels, return_dict=True).last_hidden_state
        if self.is_resnet:
            return hidden.permute(0, 2, 3, 1)
        return hidden[:, -rows * columns :].unflatten(1, (rows, columns))  # without the class token


def _select_hyperparameters(config: dict[str, Any]) -> dict[str, Any]:
    """Other keys of a config can name an attention kernel, which transformers would download and run."""
    return {key: config[key] for key in HYPERPARAMETERS if key in config}


def _get_model_class(model_type: str, source: str) -> Any:
    import transformers

    if model_type not in MODEL_CLASSES:
        raise UserError(
            f"policy.image_encoder={source} has the unsupported model type {model_type!r}. Choose a DINOv2 "
            "or a ResNet in the format of transformers, such as facebook/dinov2-small or microsoft/resnet-50."
        )
    return getattr(transformers, MODEL_CLASSES[model_type])


def _load_model(source: str, **hub_options: Any) -> tuple[nn.Module, BackboneMetadata]:
    import transformers
    from transformers.utils.hub import cached_file, extract_commit_hash

    config_file = cached_file(source, transformers.CONFIG_NAME, **hub_options)
    stored = transformers.PreTrainedConfig.get_config_dict(source, **hub_options)[0]
    model_class = _get_model_class(stored.get("model_type", stored.get("architecture")), source)
    config = _select_hyperparameters(model_class.config_class(**_select_hyperparameters(stored)).to_dict())
    config |= {key: list(config[key][:RESNET_STAGES]) for key in ("depths", "hidden_sizes") if key in config}
    model, loading_info = model_class.from_pretrained(
        source,
        config=model_class.config_class(**config),
        dtype=torch.float32,
        use_safetensors=True,
        output_loading_info=True,
        **hub_options,
    )
    if missing := loading_info["missing_keys"]:
        raise OSError(f"it is incomplete, because its checkpoint has no weight {min(missing)}.")
    revision, fingerprint = extract_commit_hash(config_file, None), compute_checksum(model.state_dict())[:16]
    return model, BackboneMetadata(name=source, revision=revision, fingerprint=fingerprint, config=config)
