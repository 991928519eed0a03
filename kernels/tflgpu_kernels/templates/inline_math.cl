{# The functions that hot code needs in a form that clang inlines, and those that PoCL gets wrong. #}
#define OVERLOAD static inline __attribute__((always_inline, overloadable))
{% for n in ("", 2, 4, 8, 16) %}
{% set F, I = "float%s" % n, "int%s" % n %}
// Splits x into n ln 2 + r, and gives exp(r) - 1. Adding 1.5 * 2^23 leaves n in the low bits.
OVERLOAD {{ F }} exp_fraction(const {{ F }} x, {{ I }} *n) {
  const {{ F }} shifted = x * 1.44269504f + 12582912.0f, whole = shifted - 12582912.0f;
  const {{ F }} r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  *n = __builtin_astype(shifted, {{ I }}) - 0x4B400000;
  return r + r * r * (0.5f + r * (1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040))))));
}
OVERLOAD {{ F }} two_to(const {{ I }} n) { return __builtin_astype((n + 127) << 23, {{ F }}); }
OVERLOAD {{ F }} EXP(const {{ F }} x) {
  {{ I }} n;
  const {{ F }} fraction = exp_fraction(x < -104.0f ? ({{ F }})(-104.0f) : x > 89.0f ? ({{ F }})89.0f : x, &n);
  return (fraction + 1.0f) * two_to(n >> 1) * two_to(n - (n >> 1));
}
// Only for x up to 88. It flushes to zero where EXP goes subnormal, which x86 takes a hundred cycles over.
OVERLOAD {{ F }} EXP_FLUSHED(const {{ F }} x) {
  {{ I }} n;
  const {{ F }} fraction = exp_fraction(x < -88.0f ? ({{ F }})(-88.0f) : x, &n);
  return (fraction + 1.0f) * two_to(n);
}
OVERLOAD {{ F }} TANH(const {{ F }} x) {
  {{ I }} n;
  const {{ F }} fraction = exp_fraction(2.0f * (x < -9.1f ? ({{ F }})(-9.1f) : x > 9.1f ? ({{ F }})9.1f : x), &n);
  const {{ F }} less_one = fraction * two_to(n) + (two_to(n) - 1.0f);
  return less_one / (less_one + 2.0f);
}
// One large lane sends a whole vector down PoCL's path for large angles, which is wrong for those near zero.
OVERLOAD {{ F }} SIN(const {{ F }} x) {
  const {{ F }} square = x * x;
  return square < 0.01f ? x * (1.0f - square * (1.0f / 6 - square * (1.0f / 120))) : sin(x);
}
OVERLOAD {{ F }} COS(const {{ F }} x) {
  const {{ F }} square = x * x;
  return square < 0.01f ? 1.0f - square * (0.5f - square * (1.0f / 24)) : cos(x);
}
// PoCL's loses digits where its operands or their ratio are near the ends of the range of floats.
OVERLOAD {{ F }} ATAN2(const {{ F }} y, const {{ F }} x) {
  const {{ F }} size = MAX(y, -y) + MAX(x, -x), ratio = y / x;
  const {{ F }} scale = size > 0x1p100f ? ({{ F }})0x1p-24f : size < 1.0f ? ({{ F }})0x1p60f : ({{ F }})1.0f;
  return x > 0.0f && ratio * ratio < 0x1p-26f ? ratio : atan2(y * scale, x * scale);
}
{% endfor %}
