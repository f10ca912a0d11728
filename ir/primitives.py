"""Families of primitives, by name. A primitive in none of them is opaque to every pass."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


IDENTITIES = _names("copy name stage stop_gradient")

# Operands are scalars, or have the result's rank with each axis its size or 1.
ELEMENTWISE = IDENTITIES | _names("""
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj convert_element_type cos cosh cospi
    digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma
    igammac imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic lt lt_to
    max min mul ne neg nextafter not one_minus_square or polygamma polynomial population_count pow
    real reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sinpi sqrt square sub tan tanh tanpi threefry2x32 xor
""")

# Elementwise, but many instructions for each element.
COSTLY = _names("cos erf erf_inv erfc exp expm1 log log1p logistic pow sin tanh threefry2x32")

REDUCTIONS = _names(
    "argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor"
)
CUMULATIVE = _names("cumlogsumexp cummax cummin cumprod cumsum")
WINDOWS = _names("reduce_window_max reduce_window_min reduce_window_sum select_and_scatter_add")
PRODUCTS = _names("conv_general_dilated dot_general")

# XLA reads through these without storing a result.
VIEWS = IDENTITIES | _names("broadcast_in_dim iota reshape squeeze")

# These move elements and compute nothing.
MOVES = VIEWS | _names("""
    bitcast_convert_type concatenate dynamic_slice dynamic_update_slice gather pad rev slice
    split stack tile transpose unstack
""")

# One pass over memory at most, so doing one again costs about as much as reading a kept result.
CHEAP = ELEMENTWISE | REDUCTIONS | MOVES | {"reduce"}

CUSTOM_RULES = _names("custom_jvp_call custom_vjp_call")
