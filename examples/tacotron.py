"""torchaudio's Tacotron 2, unedited. The body of its decoder's Python loop becomes one engine, which is replayed.

    python examples/tacotron.py

The weights are random, so each text runs to the last step. The prenet's dropout stays random, as in the original.
"""

import argparse
import time
import warnings

import torch
import torchaudio

import torch2engine as t2e

TINY = dict.fromkeys(("symbol_embedding_dim", "encoder_embedding_dim", "postnet_embedding_dim", "prenet_dim"), 16)
TINY.update(decoder_rnn_dim=16, attention_rnn_dim=16, encoder_n_convolution=1, postnet_n_convolution=2)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--longest", type=int, default=120, help="the most tokens in a text")
    parser.add_argument("--steps", type=int, default=200, help="the most frames")
    parser.add_argument("--tiny", action="store_true", help="a small model")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Reached max decoder steps")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = TINY if arguments.tiny else {}
    model = torchaudio.models.Tacotron2(**sizes, decoder_max_step=arguments.steps, gate_threshold=0.99)
    model.eval().to(device)

    def speak(tokens):
        return model.infer(torch.arange(tokens, device=device)[None] % 100)[0].cpu()

    def measure(label):
        speak(tokens := arguments.longest // 2), speak(tokens)
        start = time.perf_counter()
        first = speak(tokens)
        milliseconds = 1000 * (time.perf_counter() - start) / first.shape[2]
        spread = (speak(tokens) - first).norm() / first.norm()
        print(f"{label}: {first.shape[2]} frames, {milliseconds:.2f} ms each; two runs differ by {spread:.1e}")

    measure("PyTorch")
    engines = t2e.accelerate(model, lambda: [speak(4), speak(arguments.longest)], precision="fp16")
    measure("engines")
    print(engines.report)


if __name__ == "__main__":
    main()
