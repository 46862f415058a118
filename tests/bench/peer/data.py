"""Random weights, caches and inputs for the peer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tests.bench.peer import shapes
from tests.bench.peer.shapes import HEAD_DIM, HEADS, HIDDEN, LATENT, PAGE_TOKENS, ROTARY

GPU = torch.device("cuda")


def noise(*shape: int, deviation: float = 1) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=GPU).normal_(std=deviation)


def matrix(*shape: int) -> Tensor:
    """Keeps the size of the vectors that it multiplies."""
    return noise(*shape, deviation=shape[-1] ** -0.5)


def gain(width: int) -> Tensor:
    return 1 + noise(width, deviation=0.1)


@dataclass(frozen=True, eq=False)
class Int4:
    """One matrix for each expert. As checkpoints store it, until a kernel has packed it."""

    codes: Tensor  # [experts, rows, cols / 8].
    scales: Tensor  # [experts, rows, cols / INT4_GROUP].

    @staticmethod
    def random(rows: int, cols: int) -> "Int4":
        words = (shapes.EXPERTS, rows, cols // 8)
        codes = torch.randint(-(2**31), 2**31, words, dtype=torch.int32, device=GPU)
        # Codes average -0.5 and deviate by 4.6. Scales of one sign would make all rows drift
        # together, onto the same few experts.
        groups = cols // shapes.INT4_GROUP
        return Int4(codes, noise(shapes.EXPERTS, rows, groups, deviation=cols**-0.5 / 4.6))

    @property
    def rows(self) -> int:
        return int(self.codes.shape[1])

    @property
    def cols(self) -> int:
        return int(self.codes.shape[2]) * 8


class Layer:
    def __init__(self, dense: bool) -> None:
        self.qkv = matrix(shapes.QUERY_RANK + LATENT + ROTARY, HIDDEN)
        self.query_norm = gain(shapes.QUERY_RANK)
        self.latent_norm = gain(LATENT)
        self.query_up = matrix(HEADS * (HEAD_DIM + ROTARY), shapes.QUERY_RANK)
        self.key_up = matrix(HEADS, LATENT, HEAD_DIM).mT
        self.value_up = matrix(HEADS, HEAD_DIM, LATENT).mT
        self.output = matrix(HIDDEN, HEADS * HEAD_DIM)
        self.ffn_norm = gain(HIDDEN)
        self.next_norm = gain(HIDDEN)
        # The dense layer's MLP, or the shared expert.
        width = shapes.DENSE_WIDTH if dense else shapes.EXPERT_WIDTH
        self.up = matrix(2 * width, HIDDEN)
        self.down = matrix(HIDDEN, width)
        if not dense:
            self.router = matrix(shapes.EXPERTS, HIDDEN)
            self.bias = noise(shapes.EXPERTS, deviation=1e-3).float()
            self.experts = (Int4.random(2 * width, HIDDEN), Int4.random(HIDDEN, width))


class Model:
    def __init__(self, layers: int) -> None:
        self.embedding = noise(shapes.VOCABULARY, HIDDEN)
        self.first_norm = gain(HIDDEN)
        self.layers = [Layer(dense=index == 0) for index in range(layers)]
        self.head = matrix(shapes.VOCABULARY, HIDDEN)


class Batch:
    """One row for each stream, the last of its `context` tokens, and an input for every op."""

    def __init__(self, rows: int, context: int) -> None:
        """`context` is a multiple of PAGE_TOKENS."""
        self.rows = rows
        self.context = context
        with GPU:
            # Pages lie scattered, as kdtree-bench's do. SGLang reserves the first for padding.
            self.pages = 1 + torch.randperm(rows * context // PAGE_TOKENS).view(rows, -1)
            self.cells = (self.pages[..., None] * PAGE_TOKENS + torch.arange(PAGE_TOKENS)).flatten(
                1
            )
            self.last_cells = self.cells[:, -1].clone(memory_format=torch.contiguous_format)
            self.starts = torch.arange(rows + 1, dtype=torch.int32)
            self.lengths = torch.full((rows,), context, dtype=torch.int32)
            self.positions = torch.full((rows,), context - 1)
            angles = torch.arange(context)[:, None] * 50000 ** -(
                torch.arange(0, ROTARY, 2) / ROTARY
            )
            self.cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
            self.tokens = torch.randperm(shapes.VOCABULARY)[:rows]
            self.term_rows = torch.arange(rows * shapes.TOP_K, dtype=torch.int32)
        self.x = noise(rows, HIDDEN)
        self.queries = (noise(rows, HEADS, LATENT), noise(rows, HEADS, ROTARY))
        self.attended = noise(rows, HEADS * HEAD_DIM)
        self.caches: dict[Layer, Tensor] = {}

    def cache(self, layer: Layer) -> Tensor:
        """[cells, LATENT + ROTARY], made on first use."""
        if layer not in self.caches:
            self.caches[layer] = noise(self.cells.numel() + PAGE_TOKENS, LATENT + ROTARY)
        return self.caches[layer]
