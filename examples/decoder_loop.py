"""An autoregressive decoder with a stop token, as one engine with a Loop.

    python examples/decoder_loop.py

The decoder is an ordinary module with a Python `while` loop. Its weights are random, except that attention moves
forward through the text and the stop token fires at its end, as training would teach them to.
"""

import argparse

import torch
from torch import nn

import torch2engine as t2e


class Decoder(nn.Module):
    def __init__(self, width=64, mels=80):
        super().__init__()
        self.embedding = nn.Embedding(100, width)
        self.prenet = nn.Sequential(nn.Linear(mels, width), nn.ReLU())
        self.cell = nn.GRUCell(2 * width, width)
        self.advance = nn.Linear(width, 1)
        self.to_frame = nn.Linear(2 * width, mels)

    def forward(self, text):
        memory = self.embedding(text)
        places = torch.arange(text.shape[1], device=text.device).to(memory.dtype)
        state = torch.zeros_like(memory[:, 0])
        frame = self.to_frame(torch.cat([state, state], 1))
        focus = torch.zeros_like(state[:, :1])
        frames = []
        stopped = False
        while not stopped:
            attention = torch.softmax(-((places - focus) ** 2), 1)
            context = (attention.unsqueeze(2) * memory).sum(1)
            state = self.cell(torch.cat([self.prenet(frame), context], 1), state)
            frame = self.to_frame(torch.cat([state, context], 1))
            frames.append(frame)
            focus = focus + 0.5 * torch.sigmoid(self.advance(state))
            stop_token = torch.sigmoid(focus - places.max())
            stopped = bool(stop_token.min() > 0.5)
        return torch.stack(frames, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--longest", type=int, default=120, help="the most tokens in a text")
    longest = parser.parse_args().longest
    torch.manual_seed(0)
    model = Decoder().eval()
    fast = t2e.convert(
        model,
        torch.randint(100, (1, 8)),
        dynamic_axes={"text": {1: "tokens"}},
        profiles={"tokens": (2, 8, longest)},
        max_loop_steps=10 * longest,
        fallback="error",
    )
    print(fast.report)
    print("Loops in the graph:", sum(node.op_type == "Loop" for node in fast.engines[0].graph.model.graph.node))
    for tokens in (5, longest):
        text = torch.randint(100, (1, tokens))
        with torch.no_grad():
            expected, frames = model(text), fast(text).cpu()
        error = (frames - expected).norm() / expected.norm()
        print(f"{tokens} tokens: {frames.shape[1]} frames (PyTorch: {expected.shape[1]}), relative error {error:.1e}")


if __name__ == "__main__":
    main()
