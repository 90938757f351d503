"""Element-wise functions, and the random stream that moefast/reference/random.py defines."""

import triton
import triton.language as tl

DROPOUT_BITS = tl.constexpr(24)
WORD = tl.constexpr(64)


@triton.jit
def block_range(axis: tl.constexpr, BLOCK: tl.constexpr):
    return tl.program_id(axis).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def load_tile(base, rows, columns, row_ok, WIDTH: tl.constexpr):
    """Rows of a matrix that is WIDTH wide, in float32; zeros outside it."""
    inside = row_ok[:, None] & (columns < WIDTH)[None, :]
    pointers = base + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    return tl.load(pointers, inside, 0.0).to(tl.float32)


@triton.jit
def store_tile(base, rows, columns, row_ok, WIDTH: tl.constexpr, values):
    inside = row_ok[:, None] & (columns < WIDTH)[None, :]
    pointers = base + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    tl.store(pointers, values.to(base.dtype.element_ty), inside)


@triton.jit
def load_row(base, row, columns, WIDTH: tl.constexpr):
    return tl.load(base + row * WIDTH + columns, columns < WIDTH, 0.0)


@triton.jit
def relu(x):
    return tl.where(x <= 0, 0.0, x)  # keeps NaN


@triton.jit
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def log1p(x):
    s = x / (x + 2)
    s2 = s * s
    near_zero = s * (2 + s2 * (2 / 3 + s2 * (2 / 5 + s2 * (2 / 7 + s2 * (2 / 9)))))  # 2 atanh(s)
    return tl.where(tl.abs(x) < 0.3, near_zero, tl.log(1 + x))


@triton.jit
def draw(key, counter):
    z = key + (tl.cast(counter, tl.uint64) + 1) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


@triton.jit
def row_keys(seed, expert, rows):
    return draw(draw(tl.load(seed).to(tl.uint64), expert), rows)


@triton.jit
def mask_noise(keys, column, LOGISTIC: tl.constexpr):
    u = ((draw(keys, column) >> 41).to(tl.int32).to(tl.float32) + 0.5) / 8388608.0
    if LOGISTIC:
        noise = tl.log(u / (1 - u))
    else:
        noise = -tl.log(-log1p(u - 1))  # u - 1 is exact
    return noise


@triton.jit
def dropout_keep(keys, first_column, columns, THRESHOLD: tl.constexpr, DIGITS: tl.constexpr):
    """[rows, columns] for columns within one word. THRESHOLD has DIGITS binary digits."""
    at_least = tl.full(keys.shape, -1, tl.int64).to(tl.uint64)
    for i in range(DIGITS):  # least significant first
        ones = draw(keys, first_column // WORD * DROPOUT_BITS + (DIGITS - 1 - i))
        at_least = tl.where((THRESHOLD >> i) & 1 == 1, ones & at_least, ones | at_least)
    return (at_least[:, None] >> (columns % WORD).to(tl.uint64)[None, :]) & 1 == 1
