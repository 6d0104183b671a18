"""Between tuples of tensors and one tensor with a last axis. Nothing moves: these only rename registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def plain(rank: int) -> gl.SwizzledSharedLayout:
    return gl.SwizzledSharedLayout(1, 1, 1, list(range(rank))[::-1])


@gluon.jit
def stack_up(parts: gl.tuple) -> gl.tensor:
    """A power of two of [a, b, c] tensors as one [a, b, c, n]."""
    if len(parts) == 2:
        whole = gl.join(parts[0], parts[1])
    else:
        whole = gl.join(stack_up(parts[0::2]), stack_up(parts[1::2]))
        whole = gl.reshape(whole, [whole.shape[0], whole.shape[1], whole.shape[2], len(parts)])
    return whole


@gluon.jit
def take_apart(whole: gl.tensor, LAYOUT: gl.constexpr) -> gl.tuple:
    """The inverse of `stack_up`, with parts in `LAYOUT`."""
    COUNT: gl.constexpr = whole.shape[3]
    if COUNT == 1:
        part = gl.reshape(whole, [whole.shape[0], whole.shape[1], whole.shape[2]])
        parts = (gl.convert_layout(part, LAYOUT, assert_trivial=True),)
    else:
        even, odd = gl.split(
            gl.reshape(whole, [whole.shape[0], whole.shape[1], whole.shape[2], COUNT // 2, 2])
        )
        evens, odds = take_apart(even, LAYOUT), take_apart(odd, LAYOUT)
        parts = ()
        for index in gl.static_range(COUNT // 2):
            parts += (evens[index], odds[index])
    return parts


@gluon.jit
def index_along(AXIS: gl.constexpr, SIZE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """0 to `SIZE` along one of three axes."""
    FIRST: gl.constexpr = 1 if AXIS == 0 else 0  # the two other axes
    SECOND: gl.constexpr = 1 if AXIS == 2 else 2
    index = gl.arange(0, SIZE, gl.SliceLayout(FIRST, gl.SliceLayout(SECOND, LAYOUT)))
    return gl.expand_dims(gl.expand_dims(index, FIRST), SECOND)
