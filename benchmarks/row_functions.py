"""Functions of rows from real use, in plain PyTorch. The benchmark fuses them, and the tests check them."""

import torch
from torch import Tensor


def jensen_shannon(student: Tensor, teacher: Tensor) -> Tensor:
    """The distillation loss of GKD."""
    p, q = student.softmax(-1), teacher.softmax(-1)
    log_m = ((p + q) / 2).log()
    return (p * (student.log_softmax(-1) - log_m) + q * (teacher.log_softmax(-1) - log_m)).sum(-1) / 2


def z_loss(logits: Tensor, target: Tensor, weight: float = 1e-4) -> Tensor:
    """Cross-entropy, with PaLM's penalty on the log of the normaliser."""
    lse = logits.logsumexp(-1)
    return lse - logits.gather(-1, target[..., None]).squeeze(-1) + weight * lse**2


def sigmoid_router(logits: Tensor, bias: Tensor) -> Tensor:
    """DeepSeek-V3's gate: a sigmoid for each expert, normalised over the experts."""
    scores = (logits + bias).sigmoid()
    return scores / scores.sum(-1, keepdim=True)


def min_p(logits: Tensor, share: float = 0.05, temperature: float = 0.8) -> Tensor:
    """The probabilities of the tokens that have at least `share` of the best one's, renormalised."""
    p = (logits / temperature).softmax(-1)
    kept = torch.where(p >= share * p.amax(-1, keepdim=True), p, 0.0)
    return kept / kept.sum(-1, keepdim=True)


def grpo(logits: Tensor, tokens: Tensor, old: Tensor, advantage: Tensor, clip: float = 0.2) -> Tensor:
    """GRPO's clipped loss with an entropy bonus. `old` has the tokens' log-probabilities when sampled."""
    log_p = logits.log_softmax(-1)
    ratio = (log_p.gather(-1, tokens[..., None]).squeeze(-1) - old).exp()
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
    entropy = -(logits.softmax(-1) * log_p).sum(-1)
    return -gain - 0.01 * entropy


def focal_loss(logits: Tensor, targets: Tensor, gamma: int = 2) -> Tensor:
    """The focal loss for soft targets, which weighs each class by how far it is from certain."""
    return -(targets * (1 - logits.softmax(-1)) ** gamma * logits.log_softmax(-1)).sum(-1)


def softmax(logits: Tensor) -> Tensor:
    return logits.softmax(-1)


def arguments_for(name: str, logits: Tensor) -> tuple[Tensor, ...]:
    """Returns the tensors that the function `name` takes with these logits."""
    rows, columns = logits.shape[:-1], logits.shape[-1]
    tokens = torch.randint(columns, rows, device=logits.device)
    if name == "jensen_shannon":
        return logits, torch.randn_like(logits)
    if name == "focal_loss":
        return logits, torch.randn_like(logits).softmax(-1)
    if name == "z_loss":
        return logits, tokens
    if name == "sigmoid_router":
        return logits, logits.new_empty(columns).normal_()
    if name == "grpo":
        now = logits.float().log_softmax(-1).gather(-1, tokens[..., None]).squeeze(-1)
        return logits, tokens, now + 0.3 * torch.randn_like(now), torch.randn_like(now)
    return (logits,)


FUNCTIONS = {
    each.__name__: each for each in (jensen_shannon, z_loss, sigmoid_router, min_p, grpo, focal_loss)
}
