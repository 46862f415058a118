"""Kimi K2.6 as one rank of eight holds it, and the bytes that each op must read."""

LAYERS = 61
HIDDEN = 7168
HEADS = 8
QUERY_RANK = 1536
LATENT = 512
ROTARY = 64
HEAD_DIM = 128
DENSE_WIDTH = 2304
EXPERTS = 384
EXPERT_WIDTH = 256
TOP_K = 8
VOCABULARY = 20480
INT4_GROUP = 32
PAGE_TOKENS = 32

EPSILON = 1e-5
ROUTED_SCALE = 2.827
ATTENTION_SCALE = (HEAD_DIM + ROTARY) ** -0.5

# The rate behind kdtree-bench's floors.
H200_BYTES_PER_US = 4170e3


def floor_us(op: str, tokens: int, experts: float) -> float:
    """For `tokens` of KV over all streams, and so many distinct experts."""
    head_up = HEADS * HEAD_DIM * LATENT
    kv = tokens * (LATENT + ROTARY)
    mlp = 3 * HIDDEN * EXPERT_WIDTH
    routed = experts * mlp * (1 / 4 + 1 / INT4_GROUP)
    bf16_values = {
        "project": HIDDEN * (QUERY_RANK + LATENT + ROTARY)
        + QUERY_RANK * HEADS * (HEAD_DIM + ROTARY)
        + head_up,
        "attend": kv + head_up,
        "attention alone": kv,
        "output": HIDDEN * HEADS * HEAD_DIM,
        "moe": HIDDEN * EXPERTS + mlp + routed,
        "experts alone": routed,
        "head": HIDDEN * VOCABULARY,
    }
    return 2 * bf16_values[op] / H200_BYTES_PER_US
