"""The path by which camera frames reach a policy."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from t2da.data.batch import Batch
from t2da.errors import UserError
from t2da.policies.base import BackboneMetadata, CameraSettings, PolicyDimensions
from t2da.policies.blob_detector import SURROUND_SIDE, BlobDetector
from t2da.policies.feature_cache import gather_feature_maps
from t2da.policies.image_backbone import ImageBackbone
from t2da.policies.image_encoder import BackboneHead, ConvolutionalEncoder, shift_frames


class CameraEncoder(nn.Module):
    """Prepends each camera's features to those of the state. Without cameras, this is the identity."""

    task_columns: Tensor

    def __init__(self, settings: CameraSettings, dimensions: PolicyDimensions, state_size: int) -> None:
        super().__init__()
        self.settings, self.output_size, self.keys = settings, state_size, tuple(dimensions.schema.images)
        if not self.keys:
            return
        columns = list_task_columns(dimensions)
        self.register_buffer("task_columns", torch.tensor(columns), persistent=False)
        sizes = [(spec.shape[0], spec.shape[1]) for spec in dimensions.schema.images.values()]
        self.backbone = backbone = _build_backbone(settings, dimensions)  # shared by the cameras
        width, task_size = settings.image_width, len(columns)
        encoders = [
            BackboneHead(backbone.channels, backbone.get_map_size(size), width, task_size)
            if backbone
            else ConvolutionalEncoder(size, width, task_size)
            for size in sizes
        ]
        self.encoders = nn.ModuleList(encoders)
        self.output_size += sum(encoder.output_size for encoder in encoders)
        if settings.image_blobs and backbone and settings.image_tuning == "frozen":
            raise UserError("policy.image_blobs=true cannot be used with a frozen policy.image_encoder.")
        if settings.image_blobs and min(map(min, sizes)) < SURROUND_SIDE:
            raise UserError(f"policy.image_blobs=true needs frame sides >= {SURROUND_SIDE}, not {sizes}.")
        self.detectors = nn.ModuleList(map(BlobDetector, sizes) if settings.image_blobs else ())
        self.output_size += len(self.detectors) * BlobDetector.output_size

    def forward(self, frames: Sequence[Tensor], state_features: Tensor, task_embeddings: Tensor) -> Tensor:
        """uint8 (B, ..., H, W, 3) frames, (B, ..., F) features and (B, D) tasks -> (B, ..., output_size).

        A frozen backbone's feature maps, which are floats, may replace the frames.
        """
        if not self.keys:
            return state_features
        shape, features = state_features.shape[:-1], []
        tasks = task_embeddings.index_select(1, self.task_columns)
        if len(shape) > 1:
            tasks = tasks.repeat_interleave(shape[1], 0)
        for encoder, camera in zip(self.encoders, frames, strict=True):
            camera = camera.flatten(0, len(shape) - 1)
            inputs = camera if camera.is_floating_point() else self._preprocess_frames(camera)
            features.append(encoder(inputs, tasks).unflatten(0, shape))
        for index, detector in enumerate(self.detectors):  # on unshifted frames, for exact positions
            features.append(detector(frames[index].flatten(0, len(shape) - 1)).unflatten(0, shape))
        if self.training:  # The state often predicts the next action well enough to starve the cameras.
            is_kept = torch.rand(len(task_embeddings), device=tasks.device) >= self.settings.state_dropout
            state_features = state_features * is_kept.view(-1, *[1] * len(shape))
        return torch.cat([*features, state_features], -1)

    def gather_inputs(self, batch: Batch) -> list[Tensor]:
        """The (B, L, ...) `frames` argument of `forward`."""
        if not self.keys or not self.backbone or self.settings.image_tuning == "full":
            return [batch.gather_frames(key) for key in self.keys]
        rows, cameras = batch.observation_rows, batch.buffer.frames
        return [gather_feature_maps(self.backbone, cameras[key].frames, rows) for key in self.keys]

    def _preprocess_frames(self, frames: Tensor) -> Tensor:
        if self.training and (max_shift := round(self.settings.image_shift * max(frames.shape[1:3]))):
            frames = shift_frames(frames, max_shift)
        return self.backbone(frames) if self.backbone else frames


def _build_backbone(settings: CameraSettings, dimensions: PolicyDimensions) -> ImageBackbone | None:
    if not settings.image_encoder:
        return None
    if dimensions.image_backbone:
        backbone = ImageBackbone.from_metadata(dimensions.image_backbone)
    else:
        backbone = ImageBackbone.from_pretrained(settings.image_encoder)
    return backbone.requires_grad_(settings.image_tuning == "full")


def find_backbone_metadata(policy: nn.Module) -> BackboneMetadata | None:
    return next((each.metadata for each in policy.modules() if isinstance(each, ImageBackbone)), None)


def list_task_columns(dimensions: PolicyDimensions) -> list[int]:
    """Given word features, encoders skip the aligned embedding, which is no sum of a term for each word."""
    end = dimensions.task_size - dimensions.word_count
    aligned = range(end - dimensions.aligned_size if dimensions.word_count else end, end)
    return [column for column in range(dimensions.task_size) if column not in aligned]
