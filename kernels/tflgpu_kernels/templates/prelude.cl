{% if in_half %}
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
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
#define LOAD(T, N, p) (*(__global const unaligned_##T##N *)(p))
#define STORE(T, N, p, v) (*(__global unaligned_##T##N *)(p) = (v))
#define CONVERT(T, v) __builtin_convertvector(v, T)
#else
#define LOAD(T, N, p) vload##N(0, p)
#define STORE(T, N, p, v) vstore##N(v, 0, p)
#define CONVERT(T, v) convert_##T(v)
#endif
