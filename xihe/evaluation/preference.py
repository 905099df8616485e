"""How often a model prefers the chosen answer of a pair."""

from torch import Tensor

from xihe.preference.objective import wins


def preference_scores(log_probs: Tensor, lengths: Tensor, reference: Tensor | None) -> dict[str, float]:
    """All are [2, pairs]: chosen, then rejected. Margins are in nats."""
    margins = {"": log_probs / lengths}  # per token, or the shorter answer would nearly always win
    if reference is not None:
        margins["reward_"] = log_probs - reference  # what DPO trains, before beta
    scores = {}
    for prefix, (chosen, rejected) in margins.items():
        scores[f"{prefix}accuracy"] = wins(chosen - rejected).item() / len(chosen)
        scores[f"{prefix}margin"] = (chosen - rejected).mean().item()
    return scores
