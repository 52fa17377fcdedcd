"""The default image encoder: a small convolutional network with FiLM from the instruction."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

PIXEL_SCALE, EDGE_SCALE = 64, 3.0
NORM_GROUPS, COLOR_CHANNELS = 4, 16
WORD_GAIN = 2.0  # attention sharpens in fewer steps
KEYPOINT_COUNT, KEYPOINT_CHANNELS = 8, 4
COORDINATE_SCALE = 3.0  # so that a keypoint's coordinates vary about as much as a standardized state
MAP_FEATURES = 128


def shift_frames(frames: Tensor, max_shift: int) -> Tensor:
    """Translate each (N, H, W, 3) frame by up to `max_shift` pixels on each axis, and repeat its border."""
    count, height, width, channels = frames.shape
    left, right = (frames[:, :, column, None].expand(-1, -1, max_shift, -1) for column in (0, -1))
    padded, device = torch.cat([left, frames, right], 2), frames.device
    row_offsets, column_offsets = torch.randint(2 * max_shift + 1, (2, count, 1), device=device)
    rows = (torch.arange(height, device=device) + row_offsets - max_shift).clamp(0, height - 1)
    starts = (rows + height * torch.arange(count, device=device)[:, None]) * padded.shape[2] + column_offsets
    # Copying whole rows is several times faster than indexing pixels.
    windows = padded.flatten().unfold(0, width * channels, channels)
    return windows.index_select(0, starts.flatten()).view(frames.shape)


class FilmConvolution(nn.Module):
    """A convolution, group normalization, a scale and a shift from the task, and ReLU."""

    def __init__(self, inputs: int, outputs: int, task_size: int, kernel: int = 3, stride: int = 1) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.film = build_task_projection(task_size, 2 * outputs)

    def forward(self, maps: Tensor, tasks: Tensor) -> Tensor:
        scale, shift = self.film(tasks)[..., None, None].chunk(2, 1)
        return torch.addcmul(shift, F.group_norm(self.convolution(maps), NORM_GROUPS), 1 + scale).relu()


def build_task_projection(task_size: int, outputs: int) -> nn.Linear:
    """It starts at zero, so that a word has only the effects that the action loss gives it."""
    layer = nn.Linear(task_size, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class KeypointPooling(nn.Module):
    """Spatial softmax: the expected position and features under each of several attention maps.

    A map's logits are a sum with a term for each word, so "red" and "square" together select the red square,
    even if no training instruction has both.
    """

    coordinates: Tensor  # (2, H * W)
    output_size = KEYPOINT_COUNT * (2 + KEYPOINT_CHANNELS)

    def __init__(self, channels: int, map_size: tuple[int, int], task_size: int) -> None:
        super().__init__()
        self.queries = build_task_projection(task_size, KEYPOINT_COUNT * channels)
        nn.init.normal_(self.queries.bias, std=channels**-0.5)
        self.values = nn.Parameter(channels**-0.5 * torch.randn(KEYPOINT_COUNT, channels, KEYPOINT_CHANNELS))
        axes = (torch.linspace(-COORDINATE_SCALE, COORDINATE_SCALE, size) for size in map_size)
        self.register_buffer("coordinates", torch.cartesian_prod(*axes).T.contiguous(), persistent=False)

    def forward(self, maps: Tensor, tasks: Tensor) -> Tensor:
        cells = maps.permute(0, 2, 3, 1).flatten(1, 2)  # (N, H * W, C)
        queries = self.queries(WORD_GAIN * tasks).unflatten(1, (KEYPOINT_COUNT, -1))
        weights = (queries @ cells.mT).float().softmax(-1)
        positions = (weights[:, :, None] * self.coordinates).sum(3)  # no matmul, which autocast would round
        values = ((weights @ cells)[..., None] * self.values).sum(2)
        return torch.cat([positions, values], -1).flatten(1)


class SpatialHead(nn.Module):
    """Keypoints of one map, and features of the flattened maps at half their size."""

    output_size = KeypointPooling.output_size + MAP_FEATURES

    def __init__(
        self, keypoint_channels: int, channels: int, width: int, map_size: tuple[int, int], task_size: int
    ) -> None:
        super().__init__()
        self.keypoints = KeypointPooling(keypoint_channels, map_size, task_size)
        self.downsample = FilmConvolution(channels, 2 * width, task_size, stride=2)
        self.residual = FilmConvolution(2 * width, 2 * width, task_size)
        self.projection = nn.Linear(2 * width * math.prod(-(-size // 2) for size in map_size), MAP_FEATURES)

    def forward(self, keypoint_maps: Tensor, maps: Tensor, tasks: Tensor) -> Tensor:
        coarse = self.downsample(maps, tasks)
        coarse = coarse + self.residual(coarse, tasks)
        features = F.layer_norm(self.projection(coarse.permute(0, 2, 3, 1).flatten(1)), (MAP_FEATURES,))
        return torch.cat([self.keypoints(keypoint_maps, tasks), features], 1)


class ConvolutionalEncoder(nn.Module):
    """Three branches give maps of one size, which a SpatialHead pools.

    Keypoints get only the shape branch, which sees edges, and the color branch, which sees no neighborhood.
    So no feature of theirs stands for one color in one shape, and they cannot learn that an object which
    no training instruction names is never the target. The third branch sees everything, with FiLM.
    """

    mean_kernel: Tensor
    output_size = SpatialHead.output_size

    def __init__(self, frame_size: tuple[int, int], width: int, task_size: int) -> None:
        super().__init__()
        self.patch = patch = min(max(max(frame_size) // 16, 2), 4)
        self.padding = 0, -frame_size[1] % patch, 0, -frame_size[0] % patch
        rows, columns = (-(-size // (2 * patch)) for size in frame_size)
        self.edge_stem = nn.Linear(patch**2, width // 2)  # a one-channel convolution is several times slower
        self.shape_downsample = build_convolution(width // 2, width, stride=2)
        self.shape_residual = build_convolution(width, width, stride=1)
        mean_kernel = torch.eye(3)[..., None, None].repeat(1, 1, patch, patch) / patch**2
        self.register_buffer("mean_kernel", mean_kernel, persistent=False)  # twice as fast as avg_pool2d
        self.colors = nn.Sequential(
            nn.Conv2d(3, COLOR_CHANNELS, 1),
            nn.MaxPool2d(3, 2, 1),
            nn.GroupNorm(COLOR_CHANNELS // 2, COLOR_CHANNELS),
            nn.ReLU(),
        )
        self.stem = nn.Conv2d(3, width // 2, patch, patch)
        self.downsample = FilmConvolution(width // 2, width, task_size, stride=2)
        keypoint_channels = width + COLOR_CHANNELS
        self.head = SpatialHead(keypoint_channels, 2 * width, width, (rows, columns), task_size)

    def forward(self, frames: Tensor, tasks: Tensor) -> Tensor:
        """uint8 (N, H, W, 3) frames and (N, D) tasks -> (N, output_size). The maps are channels-last."""
        patch, pixels = self.patch, (frames.float() / PIXEL_SCALE - 2).permute(0, 3, 1, 2)
        if any(self.padding):
            pixels = F.pad(pixels, self.padding, "replicate")
        edges = compute_edges(pixels).unflatten(2, (-1, patch)).unflatten(1, (-1, patch))
        shapes = self.edge_stem(edges.transpose(2, 3).flatten(3)).relu().permute(0, 3, 1, 2)
        shapes = self.shape_downsample(shapes)
        shapes = shapes + self.shape_residual(shapes)
        colors = self.colors(F.conv2d(pixels, self.mean_kernel, stride=patch))
        modulated = self.downsample(self.stem(pixels).relu(), tasks)
        return self.head(torch.cat([shapes, colors], 1), torch.cat([shapes, modulated], 1), tasks)


def build_convolution(inputs: int, outputs: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(NORM_GROUPS, outputs), nn.ReLU())


def compute_edges(pixels: Tensor) -> Tensor:
    """(N, 3, H, W) -> (N, H, W) the gradient's magnitude, which saturates so that it hides the colors."""
    planes = pixels.contiguous()
    centers = planes[..., 1:, 1:]
    gradients = (centers - planes[..., :-1, 1:]).abs_().add_((centers - planes[..., 1:, :-1]).abs_())
    return F.pad(EDGE_SCALE * gradients.amax(1).tanh(), (1, 0, 1, 0))


class BackboneHead(nn.Module):
    """A projection of a pretrained backbone's feature map, and a SpatialHead."""

    output_size = SpatialHead.output_size

    def __init__(self, channels: int, map_size: tuple[int, int], width: int, task_size: int) -> None:
        super().__init__()
        self.projection = FilmConvolution(channels, 2 * width, task_size, kernel=1)
        self.head = SpatialHead(2 * width, 2 * width, width, map_size, task_size)

    def forward(self, maps: Tensor, tasks: Tensor) -> Tensor:
        """(N, rows, columns, channels) maps and (N, D) tasks -> (N, output_size)."""
        projected = self.projection(maps.permute(0, 3, 1, 2), tasks)
        return self.head(projected, projected, tasks)
