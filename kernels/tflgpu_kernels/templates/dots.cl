{# Integer dot products. Every form gives the same integers, and adds them to `sums`.

   dot_pairs     two shorts in each int
   dot_quads     four unsigned bytes in each int, by four signed ones
   dot_bytes     four signed bytes in each int #}
#define INLINE static inline __attribute__((always_inline))
{% if byte_dot == "arm" %}
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_int8 : enable
{% endif %}
INLINE int dot_bytes1(int sum, const int a, const int b) {
{% if byte_dot == "khr" %}
  return sum + dot(as_char4(a), as_char4(b));
{% elif byte_dot == "arm" %}
  return sum + arm_dot(as_char4(a), as_char4(b));
{% elif byte_dot == "amd" %}
  return __builtin_amdgcn_sdot4(a, b, sum, false);
{% elif byte_dot == "nvidia" %}
  __asm__("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
{% else %}
  return sum{% for shift in (24, 16, 8, 0) %} + (a << {{ shift }} >> 24) * (b << {{ shift }} >> 24){% endfor %};
{% endif %}
}
{% for n in (2, 4) %}
INLINE int{{ n }} dot_bytes{{ n }}(const int{{ n }} sums, const int a, const int{{ n }} b) {
  return (int{{ n }})({% for i in range(n) %}{{ ", " if i }}dot_bytes1(sums.s{{ i }}, a, b.s{{ i }}){% endfor %});
}
{% endfor %}

{% for n, feature, madd in ((4, "SSE2", "128"), (8, "AVX2", "256"), (16, "AVX512BW", "512")) if n in lanes %}
{% set I, S = "int%d" % n, "short%d" % n %}
{% set vnni = {"avx512_vnni": "", "avx_vnni": "%{vex%} "}.get(byte_dot) if byte_dot != "avx_vnni" or n < 16 else none %}
{% set register = "v" if byte_dot == "avx512_vnni" else "x" %}
#if {{ is_cpu | int }} && defined(__clang__) && defined(__{{ feature }}__)
{% for type in ("char", "uchar", "short") %}
typedef {{ type }} {{ type }}_pairs{{ n }} __attribute__((ext_vector_type({{ 2 * n }})));
{% endfor %}
INLINE {{ S }} interleave{{ n }}(const uchar{{ n }} a, const uchar{{ n }} b) {
  return __builtin_astype(__builtin_shufflevector(a, b{% for i in range(n) %}, {{ i }}, {{ n + i }}{% endfor %}), {{ S }});
}
{% for type in ("char", "uchar") %}
INLINE {{ I }} widen_{{ type }}{{ n }}(const {{ S }} bytes, const short zero) {
  return __builtin_astype(CONVERT(short_pairs{{ n }}, __builtin_astype(bytes, {{ type }}_pairs{{ n }})) - zero, {{ I }});
}
{% endfor %}
INLINE {{ I }} dot_pairs{{ n }}({{ I }} sums, const {{ I }} a, const {{ I }} b) {
{% if vnni is not none %}
  __asm__ volatile("{{ vnni }}vpdpwssd %2, %1, %0" : "+{{ register }}"(sums) : "{{ register }}"(a), "{{ register }}"(b));
  return sums;
{% else %}
  sums += __builtin_ia32_pmaddwd{{ madd }}(__builtin_astype(a, short_pairs{{ n }}), __builtin_astype(b, short_pairs{{ n }}));
  __asm__ volatile("" : "+v"(sums));  // Or else LLVM puts the sums off, and spills every product.
  return sums;
{% endif %}
}
#else
INLINE {{ S }} interleave{{ n }}(const uchar{{ n }} a, const uchar{{ n }} b) {
  return CONVERT({{ S }}, CONVERT({{ I }}, a) | CONVERT({{ I }}, b) << 8);
}
{% for type in ("char", "uchar") %}
{% set mask = " & 255" if type == "uchar" else "" %}
INLINE {{ I }} widen_{{ type }}{{ n }}(const {{ S }} bytes, const short zero) {
  const {{ I }} both = CONVERT({{ I }}, bytes);
  return ((both << 24 >> 24{{ mask }}) - (int)zero & 0xFFFF) | (both >> 8{{ mask }}) - (int)zero << 16;
}
{% endfor %}
INLINE {{ I }} dot_pairs{{ n }}(const {{ I }} sums, const {{ I }} a, const {{ I }} b) {
  return sums + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
}
#endif
INLINE {{ I }} dot_quads{{ n }}({{ I }} sums, const {{ I }} a, const {{ I }} b) {
#if {{ (is_cpu and vnni is not none) | int }} && defined(__clang__) && defined(__{{ feature }}__)
  __asm__("{{ vnni or "" }}vpdpbusd %2, %1, %0" : "+{{ register }}"(sums) : "{{ register }}"(a), "{{ register }}"(b));
  return sums;
#else
  return sums{% for shift in (24, 16, 8, 0) %} + (a >> {{ 24 - shift }} & 255) * (b << {{ shift }} >> 24){% endfor %};
#endif
}
{% endfor %}
