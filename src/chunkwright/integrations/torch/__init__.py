"""For PyTorch's DataLoader: a sampler that suits compressed data, and a collate that pads."""

from chunkwright.integrations.torch.collating import collate
from chunkwright.integrations.torch.sampling import ChunkSampler

__all__ = ["ChunkSampler", "collate"]
