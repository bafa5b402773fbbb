"""What a model has that only some flags act on. One whose header is not known lacks nothing."""

from perfbisect.models.choice import ModelChoice


def lacks_experts(model: ModelChoice) -> bool:
    return bool(model.header and not model.header.count("expert_count"))


def lacks_mtp_layers(model: ModelChoice) -> bool:
    return bool(model.header and not model.header.count("nextn_predict_layers"))


def lacks_pooling(model: ModelChoice) -> bool:
    """An embedding model says how to pool its tokens."""
    return bool(model.header and not model.header.count("pooling_type"))


def trained_context(model: ModelChoice) -> int:
    """0 if that is not known."""
    return model.header.count("context_length") if model.header else 0


def without_experts(model: ModelChoice, flags: list[str]) -> list[str]:
    """A notice, if `flags` act on experts and the model has none."""
    names = " or ".join(dict.fromkeys(flags))
    return [
        f"{model.name} has no experts, so this run cannot show what {names} does. "
        "Give a mixture of experts, such as `--model generated:moe-q4_k_m`."
    ] * bool(flags and lacks_experts(model))
