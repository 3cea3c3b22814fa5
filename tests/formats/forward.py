"""Forward passes in NumPy, straight from a checkpoint's own config and tensors."""

import math

import numpy as np


def decoder_logits(config, weights, tokens):
    """The next-token logits of a Llama, Mistral, Qwen or Gemma 3 after `tokens`."""
    gemma = config["model_type"] == "gemma3_text"

    def norm(x, name):
        scale = np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"])
        return x / scale * (weights[f"{name}.weight"] + gemma)

    def attend(x, layer, local):
        q, k, v = (
            linear(weights, f"{layer}.{role}_proj", x).reshape(len(x), -1, config["head_dim"])
            for role in "qkv"
        )
        if f"{layer}.q_norm.weight" in weights:
            q, k = norm(q, f"{layer}.q_norm"), norm(k, f"{layer}.k_norm")
        distance = np.subtract.outer(np.arange(len(x)), np.arange(len(x)))
        visible = (distance >= 0) & (distance < (config["sliding_window"] if local else len(x)))
        scale = config.get("query_pre_attn_scalar", config["head_dim"]) ** -0.5
        mixed = attention(rotate(q, config, local) * scale, rotate(k, config, local), v, visible)
        return linear(weights, f"{layer}.o_proj", mixed)

    def feed_forward(x, layer):
        gate = linear(weights, f"{layer}.gate_proj", x)
        gate = tanh_gelu(gate) if gemma else gate / (1 + np.exp(-gate))
        return linear(weights, f"{layer}.down_proj", gate * linear(weights, f"{layer}.up_proj", x))

    table = weights["model.embed_tokens.weight"].astype(np.float64)
    x = table[tokens] * (math.sqrt(config["hidden_size"]) if gemma else 1)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        local = gemma and (index + 1) % config["sliding_window_pattern"] != 0
        mixed = attend(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn", local)
        if gemma:
            x = x + norm(mixed, f"{layer}.post_attention_layernorm")
            fed = feed_forward(norm(x, f"{layer}.pre_feedforward_layernorm"), f"{layer}.mlp")
            x = x + norm(fed, f"{layer}.post_feedforward_layernorm")
        else:
            x = x + mixed
            x = x + feed_forward(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
    return norm(x[-1], "model.norm") @ weights.get("lm_head.weight", table).T


def rotate(x, config, local):
    frequencies, gain = rope_frequencies(config, local)
    angles = np.arange(len(x))[:, None, None] * frequencies
    first, second = np.split(x, 2, axis=-1)
    cos, sin = np.cos(angles) * gain, np.sin(angles) * gain
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def rope_frequencies(config, local):
    width = config["head_dim"]
    theta = config["rope_local_base_freq" if local else "rope_theta"]
    plain = theta ** -(np.arange(0, width, 2) / width)
    scaling = None if local else config.get("rope_scaling")
    if not scaling:
        return plain, 1
    slowed = plain / scaling["factor"]
    if scaling["rope_type"] == "linear":
        return slowed, 1
    original = scaling["original_max_position_embeddings"]
    if scaling["rope_type"] == "llama3":
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        kept = np.clip((original * plain / (2 * math.pi) - low) / (high - low), 0, 1)
        return kept * plain + (1 - kept) * slowed, 1
    low, high = (
        width * math.log(original / (turns * 2 * math.pi)) / (2 * math.log(theta))
        for turns in (32, 1)
    )
    low, high = max(math.floor(low), 0), min(math.ceil(high), width - 1)
    ramp = np.clip((np.arange(width // 2) - low) / (high - low), 0, 1)
    return ramp * slowed + (1 - ramp) * plain, 1 + 0.1 * math.log(scaling["factor"])


def bert_states(config, weights, tokens, types):
    """The last hidden states. `weights` are named without the `bert.` prefix."""

    def norm(x, name):
        centred = x - x.mean(-1, keepdims=True)
        scale = np.sqrt((centred**2).mean(-1, keepdims=True) + config["layer_norm_eps"])
        return centred / scale * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    lookups = {"word": tokens, "token_type": types, "position": range(len(tokens))}
    x = sum(weights[f"embeddings.{k}_embeddings.weight"][list(ids)] for k, ids in lookups.items())
    x = norm(x, "embeddings.LayerNorm")
    for index in range(config["num_hidden_layers"]):
        layer = f"encoder.layer.{index}"
        heads = (len(x), config["num_attention_heads"], -1)
        q, k, v = (
            linear(weights, f"{layer}.attention.self.{role}", x).reshape(heads)
            for role in ("query", "key", "value")
        )
        mixed = attention(q / math.sqrt(q.shape[-1]), k, v, visible=True)
        x = x + linear(weights, f"{layer}.attention.output.dense", mixed)
        x = norm(x, f"{layer}.attention.output.LayerNorm")
        inner = linear(weights, f"{layer}.intermediate.dense", x)
        inner = inner * (1 + np.vectorize(math.erf)(inner / math.sqrt(2))) / 2
        x = norm(x + linear(weights, f"{layer}.output.dense", inner), f"{layer}.output.LayerNorm")
    return x


def cross_encoder_score(config, weights, tokens, types):
    first = bert_states(config, weights, tokens, types)[0]
    return linear(weights, "classifier", np.tanh(linear(weights, "pooler.dense", first)))[0]


def linear(weights, name, x):
    return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)


def tanh_gelu(x):
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def attention(q, k, v, visible):
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = np.where(visible, np.einsum("qhd,khd->hqk", q, k), -np.inf)
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    mixed = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), v)
    return mixed.reshape(len(q), -1)


def cosine(a, b):
    return np.dot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)
