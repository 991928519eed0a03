{% if in_half %}
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
{% endif %}
{% if has_avx512 %}
{% include "avx512.cl" %}
{% endif %}
{% if dispatched %}
#define ENTRY(x, y, z) static __attribute__((noinline))
#define WORK_ITEM , const uint id0, const uint id1, const uint id2
#define GLOBAL_ID(axis) id##axis
{% else %}
#define ENTRY(x, y, z) __kernel __attribute__((reqd_work_group_size(x, y, z)))
#define WORK_ITEM
#define GLOBAL_ID(axis) get_global_id(axis)
// A long launch is cut into slices, each with its offset.
#define GROUP_ID(size) ((uint)get_group_id(0) + (uint)get_global_offset(0) / (size))
{% endif %}

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define WITHIN(position, extent) ((uint)(position) < (uint)(extent))

#define LOAD_ALIGNED(T, N, p) (*(__global const T##N *)(p))
#define STORE_ALIGNED(T, N, p, v) (*(__global T##N *)(p) = (v))

#if {{ is_cpu | int }} && defined(__clang__)
// PoCL calls its built-in functions without inlining them, which spills every live vector register.
#define UNALIGNED(T, N) typedef T##N unaligned_##T##N __attribute__((aligned(sizeof(T))));
#define UNALIGNED_ALL(T) UNALIGNED(T, 2) UNALIGNED(T, 4) UNALIGNED(T, 8) UNALIGNED(T, 16)
UNALIGNED_ALL(float) UNALIGNED_ALL(long) UNALIGNED_ALL(int) UNALIGNED_ALL(uint)
UNALIGNED_ALL(short) UNALIGNED_ALL(ushort) UNALIGNED_ALL(char) UNALIGNED_ALL(uchar)
{% if in_half %}
UNALIGNED(half, 4)
{% endif %}
#define LOAD(T, N, p) (*(__global const unaligned_##T##N *)(p))
#define STORE(T, N, p, v) (*(__global unaligned_##T##N *)(p) = (v))
#define STORE_PRIVATE(T, N, p, v) (*(unaligned_##T##N *)(p) = (v))
#define CONVERT(T, v) __builtin_convertvector(v, T)
{% include "inline_math.cl" %}
#else
#define LOAD(T, N, p) vload##N(0, p)
#define STORE(T, N, p, v) vstore##N(v, 0, p)
#define STORE_PRIVATE STORE
#define CONVERT(T, v) convert_##T(v)
#define EXP exp
#define EXP_FLUSHED exp
#define TANH tanh
#define SIN sin
#define COS cos
#define ATAN2 atan2
#endif

#if {{ is_cpu | int }} && defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define PREFETCH(p) __builtin_prefetch((const void *)(size_t)(p))
#else
#define PREFETCH(p)
#endif

{% for n in half_roundings %}
{% set F, I = ("float%d" % n, "int%d" % n) if n > 1 else ("float", "int") %}
// Adding 2^13 times the number's power of two pushes out the bits that a half lacks.
static inline __attribute__((always_inline)) {{ F }} nearest_half{{ n }}(const {{ F }} x) {
  const {{ I }} bits = as_{{ I }}(x), power = bits & 0x7F800000;
  const {{ F }} large = as_{{ F }}(MIN(MAX(power, ({{ I }})0x38800000), ({{ I }})0x47800000) + 0x06800000);
  const {{ F }} size = as_{{ F }}(bits & 0x7FFFFFFF) + large - large;
  return as_{{ F }}(as_{{ I }}(size > 65504.0f ? ({{ F }})INFINITY : size) | (bits & ~0x7FFFFFFF));
}

{% endfor %}
#if {{ is_cpu | int }} && defined(__clang__) && defined(__F16C__)
// PoCL's vload_halfN and vstore_halfN take the address to be aligned to the vector, and crash if it is not.
#define NARROW4(v) __builtin_astype(__builtin_ia32_vcvtps2ph(v, 0), short8).lo
#define LOAD_HALF1(p) __builtin_load_halff(p)
#define LOAD_HALF2(p) (float2)(LOAD_HALF1(p), LOAD_HALF1((p) + 1))
#define LOAD_HALF4(p) __builtin_astype(__builtin_ia32_vcvtph2ps(LOAD(short, 4, p).s01230123), float4)
#define LOAD_HALF8(p) __builtin_astype(__builtin_ia32_vcvtph2ps256(LOAD(short, 8, p)), float8)
#define LOAD_HALF16(p) (float16)(LOAD_HALF8(p), LOAD_HALF8((p) + 8))
#define STORE_HALF1(p, v) (*(__global short *)(p) = NARROW4((float4)(v)).s0)
#define STORE_HALF2(p, v) STORE(short, 2, p, NARROW4((v).s0101).s01)
#define STORE_HALF4(p, v) STORE(short, 4, p, NARROW4(v))
#define STORE_HALF8(p, v) STORE(short, 8, p, __builtin_ia32_vcvtps2ph256(v, 0))
#define STORE_HALF16(p, v) (STORE_HALF8(p, (v).lo), STORE_HALF8((p) + 8, (v).hi))
#define LOAD_HALF(N, function, p) LOAD_HALF##N(p)
#define STORE_HALF(N, function, p, v) STORE_HALF##N(p, v)
#else
#define LOAD_HALF(N, function, p) function(0, p)
#define STORE_HALF(N, function, p, v) function(v, 0, p)
#endif
