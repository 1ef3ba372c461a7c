"""Functions of vectors that are built from the operations in `simd.py`: the exponential, SiLU, GELU and rounding.

None of them calls a library, so they give the same bits on every host.
"""

import math

from vsgl.kernels.cpu.jit import inlined
from vsgl.kernels.cpu.vector.simd import Vector, as_exponent, fma, maximum, minimum, reduce_max, splat

LOG2_E = math.log2(math.e)
# ln(2) in two parts. The first has so few bits that its product with a small integer is exact.
LN2_HIGH = 0.693359375
LN2_LOW = math.log(2) - LN2_HIGH
# Adding this to an fp32 rounds it to an integer n, and leaves n + 127, the exponent field of 2^n, in the low bits.
EXPONENT_ROUNDING_BIAS = 1.5 * 2**23 + 127
TAYLOR = tuple(1 / math.factorial(power) for power in range(7, -1, -1))  # For e^r, from the highest power down.
POWER_OF_TWO = (0.00958285, 0.05590643, 0.24024099, 0.69312419, 1.0)  # The best quartic for 2^f, with |f| up to 1/2.
# Abramowitz and Stegun's formula 7.1.26 gives erfc(z) within 1.5e-7, as this polynomial in t, times t * e^(-z * z).
ERFC_SERIES = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
ERFC_RATE = 0.3275911  # t is 1 / (1 + this * z).
ROOT_HALF = math.sqrt(0.5)
# The approximation of GELU by tanh is x * sigmoid(x * (linear + cubic * x * x)).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
# An fp32 this large has no bits for a fraction. So adding it and subtracting it again rounds to the nearest integer.
ROUNDING_BIAS = 1.5 * 2**23
TINY = 1e-30  # Divisors are at least this, so that a group of zeros does not give NaN.


@inlined
def exp(x: Vector) -> Vector:
    """e^x, after clamping x to ±80 so that the result is a normal fp32.

    Write x as n * ln(2) + r, with n an integer and r within ln(2) / 2 of zero. Then e^x is 2^n * e^r. The first factor
    is made directly from its bits, and a short Taylor series gives the second.
    """
    x = minimum(maximum(x, splat(-80.0)), splat(80.0))
    biased = fma(x, splat(LOG2_E), splat(EXPONENT_ROUNDING_BIAS))
    n = biased - splat(EXPONENT_ROUNDING_BIAS)
    r = fma(n, splat(-LN2_HIGH), x)
    r = fma(n, splat(-LN2_LOW), r)
    series = splat(TAYLOR[0])
    for term in range(1, len(TAYLOR)):
        series = fma(series, r, splat(TAYLOR[term]))
    return series * as_exponent(biased)


@inlined
def rough_exp(x: Vector) -> Vector:
    """e^x within 4 parts in a million, for x up to 0. It is for results that are then rounded to 16 bits."""
    x = maximum(x, splat(-40.0))
    biased = fma(x, splat(LOG2_E), splat(EXPONENT_ROUNDING_BIAS))
    fraction = fma(x, splat(LOG2_E), splat(EXPONENT_ROUNDING_BIAS) - biased)
    series = splat(POWER_OF_TWO[0])
    for term in range(1, len(POWER_OF_TWO)):
        series = fma(series, fraction, splat(POWER_OF_TWO[term]))
    return series * as_exponent(biased)


@inlined
def silu(x: Vector) -> Vector:
    return x / (splat(1.0) + exp(splat(0.0) - x))


@inlined
def erf_gelu(x: Vector) -> Vector:
    """x times the normal distribution's CDF at x. That is ReLU, less |x| times the tail beyond |x|."""
    zero = splat(0.0)
    size = maximum(x, zero - x)
    t = splat(1.0) / fma(size, splat(ERFC_RATE * ROOT_HALF), splat(1.0))
    series = splat(ERFC_SERIES[0] / 2)
    for term in range(1, len(ERFC_SERIES)):
        series = fma(series, t, splat(ERFC_SERIES[term] / 2))
    return maximum(x, zero) - size * t * series * exp(x * x * splat(-0.5))


@inlined
def tanh_gelu(x: Vector) -> Vector:
    return x / (splat(1.0) + exp(x * fma(x * x, splat(-GELU_CUBIC), splat(-GELU_LINEAR))))


@inlined
def rounded(x: Vector, multiplier: Vector) -> Vector:
    """The whole numbers that are nearest to x * multiplier."""
    return fma(x, multiplier, splat(ROUNDING_BIAS)) - splat(ROUNDING_BIAS)


@inlined
def largest_magnitude(first: Vector, second: Vector) -> float:
    zero = splat(0.0)
    return float(reduce_max(maximum(maximum(first, zero - first), maximum(second, zero - second))))
