import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

import torch2engine as t2e
from examples.decoder_loop import Decoder

from ...helpers import assert_converts, assert_graph_converts, assert_same, graph, module

NORMS = st.sampled_from([None, "ortho", "forward"])


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
@given(st.integers(3, 40), st.sampled_from([None, 8, 21]), st.sampled_from([0, -1]), NORMS)
def test_fft(name, length, n, dim, norm):
    def function(x):
        result = getattr(torch.fft, name)(x if name == "rfft" else torch.complex(x, x.cos()), n, dim, norm)
        return result if name == "irfft" else torch.view_as_real(result.resolve_conj())

    assert_converts(function, torch.randn(length, 6), torch.randn(length + 3, 9), rewrite="fourier_transform")


def test_a_filter_in_the_frequency_domain():
    def forward(self, x):
        return torch.fft.irfft2(torch.fft.rfft2(x, norm="ortho") * self.gains, s=(6, 8), norm="ortho")

    assert_converts(
        module(forward, gains=torch.randn(6, 5, dtype=torch.complex64)), torch.randn(2, 6, 8), torch.randn(3, 6, 8)
    )


def test_a_transform_past_the_limit_is_refused():
    with pytest.raises(t2e.BuildError, match="DFT"):
        assert_converts(lambda x: torch.fft.rfft(x, 2**22).abs(), torch.randn(50))


@pytest.mark.slow
@given(st.integers(4097, 30000), st.booleans())
@example(16000, False)
@example(8209, False)  # A prime.
@example(22050, True)
def test_long_transforms(length, varies):
    def function(x):
        spectrum = torch.fft.rfft(x)
        return torch.view_as_real(spectrum), torch.fft.irfft(spectrum * spectrum, x.shape[1])

    assert_converts(function, torch.randn(2, length), torch.randn(3, 77 if varies else length))


def test_the_phase_of_the_lowest_and_highest_bins_has_pytorchs_sign():
    assert_converts(lambda x: torch.fft.rfft(x).angle(), torch.randn(40, 16), torch.randn(50, 16))


@given(st.integers(1, 30), st.booleans())
@example(1, False)
def test_windows_and_frequencies_of_a_varying_length(length, periodic):
    def function(x):
        n, names = x.shape[0], ("bartlett", "blackman", "hamming", "hann")
        windows = [(getattr(torch, f"{name}_window")(n, periodic, device=x.device) + 1) * x for name in names]
        scales = torch.fft.fftfreq(n, 0.5), torch.fft.rfftfreq(n), torch.logspace(0, 2, n)
        return windows, scales, torch.fft.fftshift(x), torch.fft.ifftshift(x)

    assert_converts(function, torch.randn(length + 5), torch.randn(length))


@given(st.integers(1, 2), st.booleans(), st.booleans(), st.booleans())
@example(2, True, True, True)
def test_an_lstm_with_a_projection(layers, bias, batch_first, both_ways):
    rnn = torch.nn.LSTM(4, 6, layers, bias, batch_first, bidirectional=both_ways, proj_size=3)
    states = layers * (1 + both_ways)
    calls = [
        (torch.randn(n, 2, 4).transpose(0, int(batch_first)), torch.randn(states, 2, 3), torch.randn(states, 2, 6))
        for n in (5, 8)
    ]
    assert_converts(module(lambda self, x, h, c: self.rnn(x, (h, c)), rnn=rnn), *calls)


@given(st.integers(2, 4))
def test_a_beamformer_solves_complex_systems(microphones):
    def function(x):
        spectra = torch.view_as_complex(x)
        noise = torch.einsum("bmt,bnt->bmn", spectra, spectra.conj()) + torch.eye(microphones, device=x.device)
        weights = torch.linalg.solve(noise, spectra.mean(2, keepdim=True))
        return torch.view_as_real(weights.mH @ spectra), torch.view_as_real(noise.inverse())

    assert_converts(function, torch.randn(2, microphones, 9, 2), torch.randn(3, microphones, 14, 2))


def test_complex_functions_and_buffers():
    def function(x):
        z, kept = torch.view_as_complex(x), torch.zeros(x.shape[:-1], dtype=torch.complex64, device=x.device)
        kept[:, :2] = z[:, :2]
        results = z.sgn(), z.sqrt(), z.log(), z.reciprocal(), torch.ones_like(z), z.masked_fill(z.real > 0, 2j), kept
        return torch.view_as_real(torch.stack([*results, x[..., 0].cfloat() * 1j]).mT)

    assert_converts(function, torch.randn(2, 3, 2), torch.randn(4, 5, 2))


def test_complex_inputs_and_outputs(tmp_path):
    model = module(lambda self, z: {"clean": z * self.gate(z.abs()).sigmoid()}, gate=torch.nn.Linear(4, 4))
    small, large = (torch.randn(n, 4, dtype=torch.complex64) for n in (2, 5))
    fast = t2e.convert(model, samples=[small, large], fallback="error")
    fast.save(tmp_path / "m.t2e")
    for converted in (fast, t2e.load(tmp_path / "m.t2e")):
        for z in (large, large[:3].conj()):
            assert_same(model(z), converted(z))
    on_arrays = t2e.load_numpy(tmp_path / "m.t2e", backend="onnxruntime")
    assert_same(model(large), on_arrays(large.numpy()))
    with pytest.raises(t2e.InputError, match="converted for a complex tensor"):
        fast(large.real)
    with pytest.raises(t2e.ExportError, match="contents of its argument 'z'"):
        t2e.convert(module(lambda self, z: z.mul_(2)), small)


@given(st.sampled_from([16, 30]), st.integers(3, 7), st.booleans(), st.booleans(), st.sampled_from([None, 90]))
@example(30, 7, True, True, 90)
def test_stft_and_back(n_fft, hop, short_window, normalized, length):
    window = torch.hamming_window(n_fft - 2 * short_window)

    def function(x):
        spectrum = torch.stft(x, n_fft, hop, len(window), window, normalized=normalized, return_complex=True)
        wave = torch.istft(spectrum * 0.5, n_fft, hop, len(window), window, normalized=normalized, length=length)
        return spectrum.abs(), wave

    assert_converts(function, torch.randn(2, 100), torch.randn(3, 131))


def test_onnx_stft_and_dft():
    model = graph(
        """g (float[1, n, 1] x) => (float[1, f, 5, 2] y, float[1, n, 2] z)
        <int64 hop = {3}, float[8] w = {1, 2, 3, 4, 4, 3, 2, 1}>
        { y = STFT(x, hop, w)  z = DFT<axis=1, inverse=1>(x) }""",
        17,
    )
    assert_graph_converts(
        model, *({"x": torch.randn(1, n, 1).numpy()} for n in (20, 33)), rewrite="short_time_fourier_transform"
    )


@given(st.integers(2, 6))
def test_complex_arithmetic(size):
    def function(x):
        a, b = torch.view_as_complex(x), torch.polar(x[..., 0].abs() + 1, x[..., 1])
        c = torch.cat([(a * b.conj() + 2) / b - 1j * a, torch.exp(a) @ b.transpose(0, 1)], 1)
        return c.real, c.imag, c.abs(), torch.angle(a), (2 - a).sum(0)[1:].imag

    assert_converts(function, torch.randn(size, 3, 2), torch.randn(size + 1, 3, 2))


@given(st.integers(1, 3), st.integers(1, 3), st.integers(0, 1), st.integers(1, 2))
@example(3, 2, 1, 2)
def test_fold(kernel, stride, padding, dilation):
    geometry = {"kernel_size": (kernel, 2), "stride": stride, "padding": padding, "dilation": dilation}
    calls = torch.randn(2, 2, 8, 9), torch.randn(3, 2, 10, 7)
    assert_converts(lambda x: F.fold(F.unfold(x, **geometry).sin(), x.shape[2:], **geometry), *calls, rewrite="fold")


@given(st.integers(1, 5), st.integers(1, 4), st.sampled_from([0, -1]))
def test_sliding_windows(size, step, dim):
    assert_converts(lambda x: x.unfold(dim, size, step), torch.randn(6, 9), torch.randn(11, 14))


def test_sequence_operators():
    model = graph("""g (float[n, 4] x) => (float[a, b] y, int64 length)
        <int64 two = {2}, int64 last = {-1}, int64 first = {0}> {
        parts = SplitToSequence(x, two)  tail = SequenceAt(parts, last)  length = SequenceLength(parts)
        one = SequenceConstruct(x, x)  more = SequenceInsert(one, tail, first)  fewer = SequenceErase(more)
        y = ConcatFromSequence<axis=0>(fewer) }""")
    assert_graph_converts(model, *({"x": torch.randn(n, 4).numpy()} for n in (4, 7)), rewrite="joined_sequence")


def test_a_python_decoder_with_a_stop_token_becomes_a_loop():
    fast = assert_converts(
        Decoder(8, 4).eval(), torch.randint(100, (1, 4)), torch.randint(100, (1, 9)), rewrite="bounded_loop"
    )
    assert "Loop" in fast.engines[0].graph.operators


def test_a_packed_lstm_gives_the_longest_length_and_not_the_inputs():
    def forward(self, x, lengths):
        packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True)
        return torch.nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], batch_first=True, padding_value=-1)

    calls = (torch.randn(2, 5, 4), torch.tensor([5, 3])), (torch.randn(3, 7, 4), torch.tensor([4, 2, 1]))
    assert_converts(module(forward, rnn=torch.nn.LSTM(4, 3, batch_first=True)), *calls)


def test_zeros_added_after_a_one_dimensional_convolution():
    model = module(
        lambda self, x: (y := self.conv(x)) + torch.zeros_like(y), conv=torch.nn.Conv1d(32, 64, 5, padding=2)
    )
    assert_converts(model, torch.randn(1, 32, 20), torch.randn(1, 32, 30), rewrite="add_of_filled_tensor")


@pytest.mark.slow
@given(
    st.sampled_from([torch.nn.LSTM, torch.nn.GRU]),
    st.sampled_from([{"scale_factor": 3}, {"scale_factor": 0.5}, {"scale_factor": 1.5}, {"size": 7}, {"size": 46}]),
    st.booleans(),
)
@example(torch.nn.LSTM, {"size": 46}, False)
@example(torch.nn.GRU, {"scale_factor": 41}, True)
def test_resizing_behind_a_recurrent_layer(kind, length, by_data):
    def forward(self, x):
        frames = x.repeat_interleave((x[:, 0, 0] > 0).long() + 1, 0) if by_data else x
        y = self.layer(frames)[0].permute(1, 2, 0)
        return (
            *(F.interpolate(each, **length) for each in (y, y.sin())),
            F.interpolate(y[None], **length, mode="bicubic"),
            *(F.interpolate(y, **length, mode="linear", align_corners=corners) for corners in (False, True)),
        )

    model = module(forward, layer=kind(3, 4))
    fast = assert_converts(model, torch.randn(4, 2, 3), torch.randn(30, 2, 3), rewrite="resize_by_gathers")
    for steps in range(5, 30, 3):  # At some lengths, the last bit of a quotient decides which frame is nearest.
        x = torch.randn(steps, 2, 3)
        assert_same(model(x), fast(x))


@pytest.mark.parametrize(
    ("attributes", "length"),
    [
        ('mode = "nearest"', 16),
        ('mode = "nearest", nearest_mode = "round_prefer_ceil", coordinate_transformation_mode = "asymmetric"', 16),
        ('mode = "nearest", nearest_mode = "ceil", coordinate_transformation_mode = "align_corners"', 9),
        ('mode = "linear", coordinate_transformation_mode = "pytorch_half_pixel"', 1),
    ],
)
def test_the_other_resizes_of_onnx_behind_a_branch(attributes, length):
    model = graph(f"""g (float[1, 2, n] x, bool flag) => (float[1, 2, {length}] y)
        <int64[3] sizes = {{1, 2, {length}}}> {{
        picked = If (flag) <then_branch = a () => (float[1, 2, n] sine) {{ sine = Sin (x) }},
                            else_branch = b () => (float[1, 2, n] cosine) {{ cosine = Cos (x) }}>
        y = Resize <{attributes}> (picked, , , sizes)
    }}""")
    feeds = [{"x": torch.randn(1, 2, n).numpy(), "flag": torch.tensor(n == 8).numpy()} for n in (8, 21)]
    assert_graph_converts(model, *feeds, rewrite="resize_by_gathers")


def test_elu_of_varying_size_after_a_recurrent_layer():
    import transformers

    sizes = {"num_filters": 4, "hidden_size": 16, "upsampling_ratios": [2], "num_lstm_layers": 1}
    decoder = transformers.EncodecModel(transformers.EncodecConfig(**sizes, target_bandwidths=[240.0])).decoder.eval()
    calls = torch.randn(1, 16, 20), torch.randn(1, 16, 50)
    shapes = {"dynamic_axes": {"hidden_states": {2: "frames"}}, "profiles": {"frames": (20, 20, 50)}}
    assert_converts(decoder, *calls, rewrite="elu_by_exp", **shapes)
