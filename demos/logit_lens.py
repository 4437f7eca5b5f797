"""Capture gpt2's residual stream, and print what each layer would predict."""

from transformer_lens_vllm import VLLMBridge

PROMPT = "When Mary and John went to the store, John gave a drink to"

with VLLMBridge.from_pretrained("gpt2") as bridge:
    _, cache = bridge.run_with_cache(
        PROMPT, names_filter=lambda name: name.endswith("hook_resid_post"), pos_slice=-1, return_type=None
    )
    print(f"{PROMPT} ...\n")
    for layer in range(bridge.cfg.n_layers):
        logits = bridge.unembed(bridge.ln_final(cache["resid_post", layer]))[0, 0]
        probabilities, tokens = logits.softmax(dim=-1).topk(3)
        guesses = zip(bridge.to_str_tokens(tokens), probabilities.tolist(), strict=True)
        print(f"layer {layer:2}  " + "  ".join(f"{word!r:>12} {probability:4.0%}" for word, probability in guesses))
