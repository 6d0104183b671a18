"""What the kernels should compute, in float64. It shares no code with the library."""

import math
from typing import NamedTuple

import torch

ROW_ERROR = 0.01  # relative L2, for one row: what 16-bit operands and results may cost
WHOLE_ERROR = {"a16": 0.01, "a8": 0.06, "a4": 0.30}  # the documented bounds, against unrounded activations
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Rounding(NamedTuple):
    """How a plan rounds the activations that enter its two products."""

    up: str = "a16"
    down: str = "a16"
    fp8: torch.dtype = torch.float8_e4m3fn
    intermediate_group: int = 0  # columns that share an FP8 scale; 0 for the whole row
    # How far a kernel's intermediate may lie from ours before it is quantized:
    sum_slack: float = 0.0  # in the first product, relative to the norm of the terms of a sum
    value_slack: float = 0.0  # after the activation, relative to the value
    intermediate_is_mx: bool = (
        False  # a dynamic FP8 scale of the intermediate is rounded up to a power of two
    )
    merges_scales: bool = False  # FP8 input that has several scales in a row is quantized again, to one


UNROUNDED = Rounding()


class Expected(NamedTuple):
    values: torch.Tensor
    # For each row, the distance that it moves if every intermediate value within the slack of a rounding
    # boundary goes the other way. Zero if nothing is rounded.
    doubt: torch.Tensor


def matrix(stack, expert):
    """One expert's weights."""
    codes = stack.codes[expert]
    if codes.dtype == torch.uint8:
        nibbles = torch.stack([codes % 16, codes // 16], -1).flatten(-2).long()
        if stack.format.name.startswith("int4"):
            values = nibbles.double()
        else:
            magnitudes = torch.tensor(E2M1, dtype=torch.float64, device=codes.device)
            values = magnitudes[nibbles % 8] * (1 - 2 * (nibbles // 8))
    else:
        values = codes.float().double()
    rows, columns = values.shape
    row, column = torch.arange(rows, device=codes.device), torch.arange(columns, device=codes.device)

    def spread(table):
        if table.dim() == 1:
            table = table[:, None]
        if stack.format.name == "fp8_block":
            half = rows // 2 if stack.gated else rows
            block_row = row // half * math.ceil(half / stack.block) + row % half // stack.block
            return table[block_row][:, column // stack.block]
        return table[row * table.shape[0] // rows][:, column * table.shape[1] // columns]

    if stack.zero_point is not None:
        values -= spread(stack.zero_point[expert])
    elif stack.format.name.startswith("int4"):
        values -= 8
    for scale in (stack.scale, stack.global_scale):
        if scale is not None:
            factors = scale[expert].float().double()
            values *= spread(2 ** (factors - 127) if scale.dtype == torch.uint8 else factors)
    return values


def _group_maxima(values, group):
    parts = values.abs().split(group or values.shape[1], 1)
    return torch.cat([part.amax(1, keepdim=True).expand_as(part) for part in parts], 1)


def _nearest_e2m1(values):
    magnitude = values.abs().clamp(max=6)
    step = torch.where(magnitude < 2, 0.5, torch.where(magnitude < 4, 1.0, 2.0))
    return values.sign() * (magnitude / step).round() * step


def rounded(values, precision, fp8, *, group=0, is_mx=False, static_scale=None, shift=0.0):
    """`values`, moved by `shift` away from zero, then quantized and dequantized."""
    if precision == "a16":
        return values
    moved = values + values.sign() * shift
    if precision == "a4":
        scale = 2 ** (_group_maxima(moved, 32) / 6).log2().ceil().clamp(min=-127)
        return _nearest_e2m1(moved / scale) * scale
    largest = torch.finfo(fp8).max
    if static_scale is None:
        scale = (_group_maxima(values, group) / largest).clamp(min=1e-300)
        scale = 2 ** scale.log2().ceil() if is_mx else scale
    else:
        scale = static_scale.item()
    return (moved / scale).clamp(-largest, largest).float().to(fp8).float().double() * scale


def activate(z, activation, gated):
    gate, up = z.chunk(2, 1) if gated else (z, torch.zeros_like(z))
    limit = activation.limit or (7.0 if activation.name in ("swiglu", "swiglustep") else math.inf)
    unclamped, gate, up = gate, gate.clamp(max=limit), up.clamp(-limit, limit)
    match activation.name:
        case "silu":
            gate = gate / (1 + (-gate).exp())
        case "gelu":
            gate = gate * torch.erfc(-gate / math.sqrt(2)) / 2
        case "gelu_tanh":
            gate = gate * (1 + (math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)).tanh()) / 2
        case "relu2":
            gate = gate.clamp(min=0) ** 2
        case "swiglu":
            gate, up = gate / (1 + (-activation.alpha * gate).exp()), up + 1
        case "swiglustep":
            gate = (unclamped / (1 + (-unclamped).exp())).clamp(max=limit)
        case "situv2":
            gate = activation.beta * (gate / activation.beta).tanh() / (1 + (-gate).exp())
            up = activation.linear_beta * (up / activation.linear_beta).tanh()
        case name:
            raise ValueError(name)
    return gate * up if gated else gate


def _entering(x, x_scale, rounding, static_scale=None):
    """The values that enter the first product."""
    if x_scale is None:
        return rounded(x.double(), rounding.up, rounding.fp8, static_scale=static_scale)
    x = x.float().double() * x_scale.double().repeat_interleave(x.shape[1] // x_scale.shape[1], 1)
    return rounded(x, rounding.up, rounding.fp8) if rounding.merges_scales and x_scale.shape[1] > 1 else x


def _local_ids(inputs, experts):
    ids = inputs.ids.long()
    if inputs.expert_map is not None:
        known = (ids >= 0) & (ids < len(inputs.expert_map))
        ids = torch.where(known, inputs.expert_map[ids * known].long(), -1)
    if inputs.row_count is not None:
        ids = ids.clone()
        ids[max(int(inputs.row_count), 0) :] = -1
    return torch.where((ids >= 0) & (ids < experts), ids, -1)


def _slack(model, z, h, term_norms, rounding):
    halves = 2 if model.up.gated else 1
    half_of = torch.arange(z.shape[1], device=z.device) // h.shape[1]
    moved = (z + rounding.sum_slack * term_norms * (half_of == half) for half in range(halves))
    from_sums = sum((activate(other, model.activation, model.up.gated) - h).abs() for other in moved)
    return from_sums + rounding.value_slack * h.abs()


def _static_scale(scale, model, fp8):
    """One for e4m3fn keeps its meaning in e4m3fnuz, whose values are half as large."""
    is_halved = fp8 == torch.float8_e4m3fnuz and model.up.codes.dtype != fp8
    return 2 * scale if scale is not None and is_halved else scale


def moe(model, inputs, rounding=UNROUNDED):
    inputs = inputs.to(model.up.codes.device)
    x = _entering(inputs.x, inputs.x_scale, rounding, _static_scale(model.input_scale, model, rounding.fp8))
    ids = _local_ids(inputs, model.experts)
    total, doubt = torch.zeros_like(x), torch.zeros_like(x[:, 0])
    for expert in ids[ids >= 0].unique().tolist():
        token, slot = (ids == expert).nonzero(as_tuple=True)
        weight = inputs.weights[token, slot, None].double()
        before, after = (weight, 1.0) if model.weight_on_input else (1.0, weight)
        up, down = matrix(model.up, expert), matrix(model.down, expert)
        z = x[token] @ up.T * before
        if model.up_bias is not None:
            z += model.up_bias[expert]
        h = activate(z, model.activation, model.up.gated)
        slack = _slack(model, z, h, (x[token].square() @ up.square().T).sqrt() * before, rounding)
        options = dict(
            group=rounding.intermediate_group,
            is_mx=rounding.intermediate_is_mx,
            static_scale=_static_scale(model.intermediate_scale, model, rounding.fp8),
        )
        low, h, high = (
            rounded(h, rounding.down, rounding.fp8, shift=sign * slack, **options) for sign in (-1, 0, 1)
        )
        y = h @ down.T
        if model.down_bias is not None:
            y += model.down_bias[expert]
        total.index_add_(0, token, y * after)
        # Slots of one token that name the same expert hold the same values, and so flip together.
        repeats = (ids == expert).sum(1)[token]
        as_if_unrelated = ((high - low) * down.norm(dim=0) * after).square().sum(1)
        together = ((high + low - 2 * h) @ down.T * after).square().sum(1)  # as when a group's scale flips
        doubt.index_add_(0, token, torch.maximum(as_if_unrelated, together) * repeats)
    return Expected(total, doubt.sqrt())


def dense(stack, bias, x, x_scale=None, rounding=UNROUNDED):
    device = stack.codes.device
    x = _entering(x.to(device), x_scale if x_scale is None else x_scale.to(device), rounding)
    y = x @ matrix(stack, 0).T
    return Expected(y if bias is None else y + bias[0], torch.zeros_like(y[:, 0]))


def route(logits, bias, rule):
    """Weights and ids, best first, worked out a row at a time."""
    wide = logits.double().cpu()
    softplus = torch.logaddexp(wide, torch.zeros_like(wide))
    scores = dict(softmax=wide.softmax(1), sigmoid=wide.sigmoid(), sqrtsoftplus=softplus.sqrt())[rule.scoring]
    merits = scores if bias is None else scores + bias.double().cpu()
    experts = logits.shape[1]
    size = experts // rule.groups
    all_weights, all_ids = [], []
    for score, merit in zip(scores.tolist(), merits.tolist()):
        best = [sorted(merit[g * size : (g + 1) * size], reverse=True) for g in range(rule.groups)]
        rank = [group[0] if bias is None else sum(group[:2]) for group in best]
        kept = sorted(range(rule.groups), key=lambda g: -rank[g])[: rule.top_groups]  # sorted() is stable
        ids = sorted((e for e in range(experts) if e // size in kept), key=lambda e: -merit[e])[: rule.top_k]
        divisor = sum(score[e] for e in ids) if rule.renormalize else 1.0
        shared = range(experts, experts + rule.shared_experts)
        all_weights.append(
            [score[e] / divisor * rule.scale for e in ids] + [rule.shared_weight for _ in shared]
        )
        all_ids.append([*ids, *shared])
    return torch.tensor(all_weights), torch.tensor(all_ids, dtype=torch.int32)


def _excess(got, expected):
    """Each row's error, as a multiple of what it is allowed. A row that should be zero is allowed none."""
    error = (got.to(expected.values) - expected.values).norm(dim=1)
    allowed = torch.hypot(ROW_ERROR * expected.values.norm(dim=1), expected.doubt)
    return torch.where(error == 0, 0.0, error / allowed).nan_to_num(nan=math.inf, posinf=math.inf)


def relative_error(got, want):
    return float((got.to(want.device).double() - want.double()).norm() / want.double().norm())


def closest(got, expected_with, rounding, x_scale):
    """`expected_with(rounding)`. A plan may keep or merge the scales of FP8 input, so both are tried."""
    choices = [rounding] if x_scale is None else [rounding, rounding._replace(merges_scales=True)]
    return min(map(expected_with, choices), key=lambda expected: relative_error(got, expected.values))


def assert_rows_match(got, expected, label=""):
    __tracebackhide__ = True
    assert got.shape == expected.values.shape
    excess = _excess(got, expected)
    wrong = (excess > 1).nonzero().flatten().tolist()
    if wrong:
        worst = int(excess.argmax())
        have, want = got[worst].to(expected.values), expected.values[worst]
        columns = (~((have - want).abs() <= 0.1 * want.square().mean().sqrt())).nonzero().flatten().tolist()
        raise AssertionError(
            f"{label}: {len(wrong)} of {len(got)} rows are wrong, starting with {wrong[:8]}. "
            f"Row {worst} is off by {relative_error(have, want):.4f}, {float(excess[worst]):.2f} times its "
            f"allowance; {len(columns)} of its columns are far off, starting with {columns[:8]}. "
            f"It begins {have[:4].float().tolist()}, expected {want[:4].float().tolist()}"
        )


def is_told_apart(other, expected):
    """Whether a kernel that computed `other` would clearly fail."""
    return bool((_excess(other.values, expected) > 2).any())
