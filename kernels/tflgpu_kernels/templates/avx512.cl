{# For a processor with AVX-512 that is newer than PoCL's compiler, which takes Zen 4 for Zen 3. #}
#if defined(__clang__) && defined(__AVX2__) && !defined(__AVX512F__)
{% if dispatched %}
// The dispatcher's functions are never inlined into PoCL's own, so they can have a target of their own.
#pragma clang attribute push (__attribute__((target("avx512f,avx512vl,avx512bw,avx512dq"))), apply_to = function)
#define __AVX512BW__ 1
#define END_OF_FUNCTIONS _Pragma("clang attribute pop")
{% endif %}
// PoCL links its library for AVX-512 all the same, and then aborts on the functions of 16 lanes.
{% for f in "floor ceil rint round sqrt expm1 log sin cos fmod pow atan2".split() %}
{% set names = "xy" if f in ("fmod", "pow", "atan2") else "x" %}
{% for n in ("", 2, 4, 8, 16) %}
static inline __attribute__((always_inline, overloadable))
float{{ n }} narrow_{{ f }}(float{{ n }} {{ names | join(", float%s " % n) }}) {
{% if n == 16 %}
  return (float16)({{ f }}({{ names | join(".lo, ") }}.lo), {{ f }}({{ names | join(".hi, ") }}.hi));
{% else %}
  return {{ f }}({{ names | join(", ") }});
{% endif %}
}
{% endfor %}
#undef {{ f }}
#define {{ f }} narrow_{{ f }}
{% endfor %}
#endif
