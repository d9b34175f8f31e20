"""What the field's names for metrics say: whether a higher or a lower value is the better."""

from __future__ import annotations

import re
from typing import Literal

_HIGHER = {
    *("acc", "accuracy", "f1", "auc", "auroc", "auprc", "dice", "dsc", "iou", "miou", "jaccard", "map", "ap", "r2"),
    *("precision", "recall", "sensitivity", "specificity", "bleu", "rouge", "rougel", "rougelsum", "meteor", "mcc"),
    *("match", "kappa", "pearson", "spearman", "correlation", "psnr", "ssim", "ndcg", "mrr", "likelihood", "reward"),
}
_LOWER = {
    *("loss", "error", "err", "perplexity", "ppl", "mse", "rmse", "mae", "mape", "nll", "ce", "bce", "logloss"),
    *("wer", "cer", "eer", "ece", "fid", "brier", "hausdorff", "hd", "bpc", "bpb", "distance", "cost"),
}
_NEGATED = {"neg", "negative", "negated"}
# A name with one of these words may stand for a change in the metric, or for its inverse.
_UNCLEAR = {"reduction", "improvement", "gain", "drop", "decrease", "increase", "change", "delta", "diff", "gap"}
_UNCLEAR |= {"minus", "inv", "inverse", "free", "std", "variance"}


def best_value(name: str) -> Literal["min", "max"] | None:
    """Returns which of a metric's values is the best, or None if its name does not settle that."""
    found = [word if word in _HIGHER else word.rstrip("0123456789") for word in words_of(name)]
    is_lower, is_higher = bool(_LOWER.intersection(found)), bool(_HIGHER.intersection(found))
    if found[-1:] in (["loss"], ["error"]):  # dice_loss is a loss, although dice is a score
        is_higher = False
    # A name such as error_detection_rate measures a task about errors, and is not itself an error.
    if is_lower and {"detection", "correction"}.intersection(found[1:]) and found[-1] not in _LOWER:
        return None
    if is_lower == is_higher or _UNCLEAR.intersection(found) or re.match(r"1\s*-", name):
        return None
    if not _NEGATED.intersection(found):
        return "min" if is_lower else "max"
    # A negating word flips a likelihood, or a name such as neg_loss. Elsewhere it may name a class: recall_negative.
    is_flipped = "likelihood" in found or (is_lower and found[0] in _NEGATED and found[0] != "negative")
    return ("max" if is_lower else "min") if is_flipped else None


def words_of(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name).lower())
