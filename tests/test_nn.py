"""The packed blocks against plain, padded PyTorch."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from chiasm.config import HardwareSettings
from chiasm.errors import SettingsError
from chiasm.nn import attention as attention_module
from chiasm.nn.attention import Attention, AttentionPlan
from chiasm.nn.blocks import Stack, StackShape
from chiasm.nn.dropout import dropout
from chiasm.nn.hardware import choose_hardware
from chiasm.nn.linear import Linear
from chiasm.nn.packing import Tokens, join

WIDTH, HEADS = 24, 3
LENGTHS = np.array([5, 1, 33, 16, 70, 17, 5])
CPU = torch.device("cpu")


def padded(values, lengths):
    return pad_sequence(values.split(lengths.tolist()), batch_first=True)


def real(lengths, device):
    return (torch.arange(lengths.max()) < torch.tensor(lengths)[:, None]).to(device)


def plain_attention(module, queries, keys, query_lengths, key_lengths, prefix=None):
    """Padded to the longest, with an explicit mask."""
    width, device = queries.shape[1], queries.device
    q = module.qkv(padded(queries, query_lengths))[..., :width]
    k, v = module.qkv(padded(keys, key_lengths))[..., width:].chunk(2, -1)
    q, k, v = (each.unflatten(-1, (HEADS, -1)).transpose(1, 2) for each in (q, k, v))
    allowed = real(key_lengths, device)[:, None, None, :]
    if prefix is not None:
        place = torch.arange(k.shape[2], device=device)
        in_prefix = place < torch.tensor(prefix, device=device)[:, None, None, None]
        allowed = allowed & (in_prefix | (place <= place[:, None]))
    weights = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~allowed, -torch.inf).softmax(-1)
    return module.out((weights @ v).transpose(1, 2).flatten(2))[real(query_lengths, device)]


def assert_same_with_gradients(ours, theirs, leaves, **tolerance):
    tolerance = tolerance or {"atol": 2e-5, "rtol": 1e-4}
    assert_close(ours, theirs, **tolerance)
    upstream = torch.randn_like(theirs)
    gradients = (torch.autograd.grad(output, leaves, upstream) for output in (ours, theirs))
    assert_close(*gradients, **tolerance)


@pytest.fixture(params=["by device", "fused"])
def kernel(request, monkeypatch):
    """Also runs the GPU's kernel and grouping on the CPU."""
    torch.manual_seed(0)
    if request.param == "fused":
        monkeypatch.setattr(attention_module, "attend_by_products", attention_module.attend_fused)
        monkeypatch.setattr(attention_module, "_CPU_LENGTH_STEP", attention_module._GPU_LENGTH_STEP)


@pytest.mark.parametrize("prefix", [None, np.array([2, 1, 0, 16, 30, 3, 0])], ids=["self", "prefix"])
def test_packed_equals_padded(kernel, device, prefix):
    module = Attention(WIDTH, HEADS, 0.0).to(device)
    tokens = torch.randn(LENGTHS.sum(), WIDTH, device=device, requires_grad=True)
    plan = AttentionPlan(LENGTHS, device) if prefix is None else AttentionPlan.prefix(LENGTHS, prefix, device)
    theirs = plain_attention(module, tokens, tokens, LENGTHS, LENGTHS, prefix)
    assert_same_with_gradients(module(tokens, plan), theirs, [tokens, *module.parameters()])


def test_packed_equals_padded_across_streams(kernel, device):
    module, query_lengths = Attention(WIDTH, HEADS, 0.0).to(device), np.array([0, 9, 2, 40, 0, 1, 3])
    queries = torch.randn(query_lengths.sum(), WIDTH, device=device, requires_grad=True)
    keys = torch.randn(LENGTHS.sum(), WIDTH, device=device, requires_grad=True)
    ours = module(queries, AttentionPlan(LENGTHS, device, query_lengths), context=keys)
    theirs = plain_attention(module, queries, keys, query_lengths, LENGTHS)
    assert_same_with_gradients(ours, theirs, [queries, keys, *module.parameters()])


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 50), min_size=1, max_size=6))
def test_packed_equals_padded_at_any_lengths(lengths):
    module, lengths = Attention(WIDTH, HEADS, 0.0), np.array(lengths)
    tokens = torch.randn(lengths.sum(), WIDTH, requires_grad=True)
    theirs = plain_attention(module, tokens, tokens, lengths, lengths)
    assert_same_with_gradients(module(tokens, AttentionPlan(lengths, CPU)), theirs, [tokens])


def random_stack(pre_norm, device=CPU, rate=0.0):
    torch.manual_seed(0)
    shape = StackShape(width=WIDTH, layers=2, heads=HEADS, inner_width=40, norm_eps=1e-5, pre_norm=pre_norm)
    return Stack(shape, rate).to(device)


@pytest.mark.parametrize("pre_norm", [False, True])
def test_stack_equals_torchs_encoder(device, pre_norm):
    stack = random_stack(pre_norm, device)
    tokens = torch.randn(LENGTHS.sum(), WIDTH, device=device, requires_grad=True)
    states = padded(tokens, LENGTHS)
    for block in stack.blocks:
        layer = nn.TransformerEncoderLayer(
            WIDTH, HEADS, 40, 0.0, F.gelu, batch_first=True, norm_first=pre_norm
        )
        layer.self_attn.in_proj_weight, layer.self_attn.in_proj_bias = block.attention.qkv.parameters()
        layer.self_attn.out_proj, layer.linear1, layer.linear2 = (
            block.attention.out,
            block.expand,
            block.contract,
        )
        layer.norm1, layer.norm2 = block.attention_norm, block.feed_forward_norm
        states = layer(states, src_key_padding_mask=~real(LENGTHS, device))
    rows = np.array([140, 0, 7, 7, 146, 30])  # Unsorted, repeated, and missing whole sequences.
    theirs = stack.final_norm(states)[real(LENGTHS, device)][rows]
    ours = stack(tokens, AttentionPlan(LENGTHS, device), rows)
    assert_same_with_gradients(ours, theirs, [tokens, *stack.parameters()])


def test_later_tokens_change_nothing_before_them():
    stack, lengths, rows = random_stack(False), np.array([10]), np.arange(10)
    plan, tokens = AttentionPlan.prefix(lengths, np.array([4]), CPU), torch.randn(10, WIDTH)
    before = stack(tokens, plan, rows)
    tokens[7] = torch.randn(WIDTH)
    assert ((stack(tokens, plan, rows) - before).abs().amax(1) > 1e-6).tolist() == [False] * 7 + [True] * 3


def test_bf16_is_close_to_fp32(device):
    stack, rows = random_stack(False, device), np.arange(LENGTHS.sum())
    tokens = torch.randn(LENGTHS.sum(), WIDTH, device=device, requires_grad=True)
    with torch.autocast(device.type, torch.bfloat16):
        rough = stack(tokens, AttentionPlan(LENGTHS, device), rows)
    exact, upstream = stack(tokens, AttentionPlan(LENGTHS, device), rows), torch.randn_like(rough)
    leaves = [tokens, *stack.parameters()]
    ours, theirs = ([each, *torch.autograd.grad(each, leaves, upstream)] for each in (rough, exact))
    for one, other in zip(ours, theirs, strict=True):
        assert one.dtype == torch.float32
        assert 0 <= (one - other).norm() / other.norm() < 0.03
    assert not torch.equal(rough, exact)


def test_no_tensor_is_left_on_the_host():
    """The meta device takes the GPU's code path, and refuses to mix with CPU tensors."""
    meta = torch.device("meta")
    stack, tokens = random_stack(False, meta, 0.1), torch.empty(LENGTHS.sum(), WIDTH, device=meta)
    stack(tokens, AttentionPlan.prefix(LENGTHS, LENGTHS // 2, meta), np.array([0, 9])).sum().backward()
    assert all(parameter.grad.is_meta for parameter in stack.parameters())


def test_join_keeps_each_sequence_together():
    first = Tokens(torch.tensor([[0.0], [1], [2]]), np.array([2, 0, 1]))
    second = Tokens(torch.tensor([[10.0], [11], [12]]), np.array([1, 2, 0]))
    joint, places = join([first, second])
    assert joint.values.flatten().tolist() == [0, 1, 10, 11, 12, 2]
    assert joint.lengths.tolist() == [3, 2, 1]
    assert [each.tolist() for each in places] == [[0, 1, 5], [2, 3, 4]]


def test_dropout_has_its_rate_and_keeps_the_mean():
    torch.manual_seed(0)
    values = torch.ones(20_001, requires_grad=True)
    outputs = torch.stack([dropout(values, 0.1) for _ in range(300)])
    # Rounding the rate to a whole byte would give 0.0977 or 0.1016.
    assert float((outputs == 0).float().mean()) == pytest.approx(0.1, abs=6e-4)
    assert float(outputs.detach().mean()) == pytest.approx(1, abs=1e-3)
    assert_close(torch.autograd.grad(outputs[0].sum(), values)[0], outputs[0])
    assert not torch.equal(outputs[0], outputs[1])
    torch.manual_seed(0)
    assert torch.equal(dropout(values, 0.1), outputs[0])


@pytest.mark.parametrize("native", [False, True])
def test_precision_follows_the_hardware(monkeypatch, native):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert choose_hardware(HardwareSettings(device="cpu")).precision == ("bf16" if native else "fp32")


def test_an_absent_device_is_named():
    with pytest.raises(SettingsError, match="cuda:99"):
        choose_hardware(HardwareSettings(device="cuda:99"))


@pytest.mark.parametrize(
    ("rows", "inner", "outer"), [(0, 8, 8), (20, 16, 24), (300, 64, 256), (300, 640, 256)]
)
@pytest.mark.parametrize("activation", [None, F.gelu])
def test_our_bf16_linear_equals_torchs(monkeypatch, rows, inner, outer, activation):
    """At sizes on both sides of each choice of kernel."""
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    torch.manual_seed(0)
    layer, values = Linear(inner, outer), torch.randn(rows, inner, dtype=torch.bfloat16, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        ours = layer(values, activation)
        theirs = F.linear(activation(values) if activation else values, layer.weight, layer.bias)
    assert_same_with_gradients(ours, theirs, [values, *layer.parameters()], atol=0.02, rtol=0.02)
