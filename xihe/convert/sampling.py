"""chat.py's sampling defaults as other engines spell them. What Xihe leaves off is named too, or theirs would apply."""

from typing import Any

from xihe.inference.sampling import Decoding


def for_transformers() -> dict[str, Any]:
    """For generation_config.json, which vLLM reads too. Without a top_k of 0, transformers would take 50."""
    ours = Decoding()
    names = ("temperature", "top_k", "top_p", "repetition_penalty")
    return {"do_sample": True} | {name: getattr(ours, name) for name in names}


def for_gguf() -> dict[str, Any]:
    """llama.cpp's own are a top_k of 40 and a min_p of 0.05, with the temperature applied after top_p."""
    ours = Decoding()
    settings = {"temp": ours.temperature, "top_k": ours.top_k, "top_p": ours.top_p, "min_p": 0.0}
    settings |= {"penalty_repeat": ours.repetition_penalty}
    # All of its samplers stay, so that their flags work.
    order = "penalties;dry;top_n_sigma;temperature;top_k;typ_p;top_p;min_p;xtc"
    return {f"general.sampling.{key}": value for key, value in {**settings, "sequence": order}.items()}
