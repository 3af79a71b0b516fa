"""The programs that `benchmarks.programs` times.

Each has a `model`, and the `run` and `options` for `accelerate`. `call` is timed, `first` makes one token or frame,
and `short` a few. `check` compares what `result` gave on engines with PyTorch.
"""

from unittest import mock

import torch
import transformers as hf

NEW_TOKENS = 100
TOLERANCE = 2e-2


def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


def relative_error(ours, theirs):
    return float((ours.float() - theirs.float()).norm() / theirs.float().norm())


class Generating:
    is_compared_with_compiled = True
    batch, tokens = 1, 16

    def __init__(self, name, tiny):
        hf.logging.set_verbosity_error()
        with torch.device(device()):
            model = self.make(tiny).eval()
        self.name, self.model = name, model.half() if torch.cuda.is_available() else model
        self.shown, self.unseen = self.prompt(), self.prompt()
        self.options = {"max_tokens": self.tokens + NEW_TOKENS + 12}

    def prompt(self):
        return torch.randint(5, 1000, (self.batch, self.tokens), device=device())

    def call(self, new=NEW_TOKENS, prompt=None, **options):
        prompt = self.unseen if prompt is None else prompt
        return self.model.generate(prompt, max_new_tokens=new, min_new_tokens=new, do_sample=False, **options)

    def run(self):
        return self.call(4, self.shown)

    def first(self):
        return self.call(1)

    def short(self):
        return self.call(4)

    def profiled(self):
        return self.call(21)

    def result(self):
        """The tokens from the loop on the GPU, and the tokens and logits from transformers' loop on the engines."""
        whole = self.call(24, return_dict_in_generate=True, output_logits=True)
        return self.call(), whole["sequences"], torch.stack(whole["logits"], 1)

    def check(self, result):
        """Random weights make near ties, so PyTorch is given the same tokens, and must rate each as nearly the best."""
        tokens, sequences, logits = result
        tokens = torch.cat([sequences[:, : -logits.shape[1]], tokens[:, -NEW_TOKENS:]], 1)
        theirs = self.logits_for(tokens)[:, -NEW_TOKENS:].float()
        config = self.model.generation_config
        theirs[..., [config.eos_token_id, *(config.suppress_tokens or ())]] = theirs.min()
        theirs[:, 0, config.begin_suppress_tokens or []] = theirs.min()
        best, chosen = theirs.amax(2), theirs.gather(2, tokens[:, -NEW_TOKENS:, None])[..., 0]
        shortfall = float(((best - chosen) / (best - theirs.mean(2))).max())
        error = relative_error(logits, self.logits_for(sequences)[:, -logits.shape[1] :])
        return {"error": max(error, shortfall), "same tokens": float((best == chosen).float().mean())}

    def logits_for(self, tokens):
        if self.model.config.is_encoder_decoder:
            return self.model(self.unseen, decoder_input_ids=tokens[:, :-1], use_cache=False).logits
        return self.model(tokens[:, :-1], use_cache=False, logits_to_keep=NEW_TOKENS).logits


class Gpt2(Generating):
    def make(self, tiny):
        sizes = {"n_layer": 1, "n_embd": 24} if tiny else {}
        return hf.GPT2LMHeadModel(hf.GPT2Config(n_positions=max(1024, self.tokens + NEW_TOKENS + 12), **sizes))


class Gpt2Batch(Gpt2):
    is_compared_with_compiled = False
    batch = 8


class Gpt2LongPrompt(Gpt2):
    is_compared_with_compiled = False
    tokens = 1000


class Llama(Generating):
    """Of SmolLM2-135M's size."""

    def make(self, tiny):
        sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 1 if tiny else 30}
        heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
        vocabulary = 1000 if tiny else 49152
        return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **heads, vocab_size=vocabulary, tie_word_embeddings=True))


class T5Small(Generating):
    tokens = 32

    def make(self, tiny):
        sizes = {"num_layers": 1, "d_model": 32, "d_ff": 32} if tiny else {}
        return hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0, **sizes))


class WhisperSmall(Generating):
    def make(self, tiny):
        each = {"layers": 1 if tiny else 12, "attention_heads": 2 if tiny else 12, "ffn_dim": 32 if tiny else 3072}
        sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in each.items()}
        return hf.WhisperForConditionalGeneration(hf.WhisperConfig(d_model=32 if tiny else 768, **sizes))

    def prompt(self):
        return torch.randn(1, 80, 3000, device=device(), dtype=self.model.dtype)


class Tacotron2:
    is_compared_with_compiled = False

    def __init__(self, name, tiny):
        import torchaudio

        names = ("symbol_embedding", "encoder_embedding", "postnet_embedding", "decoder_rnn", "attention_rnn")
        sizes = {f"{each}_dim": 16 for each in names if tiny}
        model = torchaudio.models.Tacotron2(**sizes, decoder_max_step=NEW_TOKENS, gate_threshold=0.99)
        self.name, self.model, self.options = name, model.eval().to(device()), {"precision": "fp16"}
        self.text = torch.randint(100, (1, 120), device=device())

    def call(self, steps=NEW_TOKENS, tokens=60):
        with mock.patch.object(self.model.decoder, "decoder_max_step", steps):
            return self.model.infer(self.text[:, :tokens])[0]

    def run(self):
        return self.call(24, 8), self.call(NEW_TOKENS, 120)

    def first(self):
        return self.call(1)

    def short(self):
        return self.call(4)

    def profiled(self):
        return self.call()

    def result(self):
        return torch.stack([self.call(24) for _ in range(4)])

    def check(self, result):
        """The prenet's dropout is random. So the engines may differ from PyTorch by as much as it does from itself."""
        first, second = self.result(), self.result()
        spread = relative_error(second, first)
        return {"error": max(relative_error(result, first) - 1.5 * spread, 0.0), "spread": spread}


PROGRAMS = {
    "gpt2": Gpt2,
    "llama_135m": Llama,
    "whisper_small": WhisperSmall,
    "t5_small": T5Small,
    "tacotron2": Tacotron2,
    "gpt2_batch_8": Gpt2Batch,
    "gpt2_prompt_1000": Gpt2LongPrompt,
}
