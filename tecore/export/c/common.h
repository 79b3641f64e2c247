/* Kernels for $TARGET, written by `tecore build --header`. For C99 and C++.
 *
 * Link with the library that was built with it. Arrays are contiguous, and their lengths follow
 * the other arguments. Each function returns TECORE_OK, or a code; if `error` is not NULL, it then
 * holds the code and a message. Kernels check their arguments before they write. They run on
 * OpenMP's threads, and may be called from several threads at once.
 */

#ifndef TECORE_KERNELS_H
#define TECORE_KERNELS_H

#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#ifndef __${ARCH}__
#error "these kernels are for $ARCH"
#endif

#ifdef __cplusplus
extern "C" {
#endif

#define TECORE_TARGET_NAME "$TARGET"

typedef uint16_t tecore_bfloat16;
typedef uint16_t tecore_float16;

typedef enum {
  TECORE_OK,
  TECORE_BAD_ARGUMENT,
  TECORE_NO_MEMORY,
  TECORE_UNSUPPORTED_CPU,
  TECORE_BAD_FILE
} tecore_status;

typedef struct {
  tecore_status code;
  char message[$MESSAGE_BYTES];
} tecore_error;

/* How many threads a kernel called from this thread may use. OMP_NUM_THREADS sets it, and
 * otherwise the affinity mask and any cgroup CPU quota cap it. */
int64_t tecore_num_threads(void);

/* Names that end in an underscore are the header's own. */

typedef struct { /* DLPack's DLTensor */
  const void *data;
  int32_t device_type, device_id, ndim;
  uint32_t dtype;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
} tecore_tensor_;

typedef struct { /* tvm-ffi's TVMFFIAny */
  int64_t type, bits;
} tecore_value_;

typedef int32_t tecore_kernel_(void *, tecore_value_ *, int32_t, tecore_value_ *);

static inline tecore_status tecore_fail_(tecore_error *error, tecore_status code, const char *start,
                                         const char *rest) {
  if (error) {
    error->code = code;
    snprintf(error->message, sizeof error->message, "%.60s%.250s", start, rest);
  }
  return code;
}

/* A kernel's refusal is "Kind: message". */
static inline tecore_status tecore_refused_(tecore_error *error, const char *refusal) {
  const char *colon = strchr(refusal, ':');
  if (!colon) return tecore_fail_(error, TECORE_NO_MEMORY, "no memory for the threads", "");
  tecore_status code = strncmp(refusal, "MemoryError", 11) ? TECORE_BAD_ARGUMENT : TECORE_NO_MEMORY;
  return tecore_fail_(error, code, "", colon + 2);
}

#ifdef __x86_64__
static inline int tecore_cpuid_(unsigned leaf, unsigned subleaf, int which, unsigned bits) {
  unsigned words[4] = {0, 0, 0, 0};
  __get_cpuid_count(leaf, subleaf, &words[0], &words[1], &words[2], &words[3]);
  return (words[which] & bits) == bits;
}

/* Whether the system saves these registers. */
static inline int tecore_xcr0_(unsigned bits) {
  unsigned low = 0, high = 0;
  if (tecore_cpuid_(1, 0, 2, 1u << 27)) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return (low & bits) == bits;
}
#endif

/* Whether this CPU can run the library. Every kernel's function checks this too. */
static inline tecore_status tecore_check_cpu(tecore_error *error) {
  static int passed;
  if (__atomic_load_n(&passed, __ATOMIC_RELAXED)) return TECORE_OK;
  const char *lacking = NULL;
$FEATURE_TESTS
  if (lacking) return tecore_fail_(error, TECORE_UNSUPPORTED_CPU, "this CPU lacks ", lacking);
  __atomic_store_n(&passed, 1, __ATOMIC_RELAXED);
  return TECORE_OK;
}

static inline tecore_value_ tecore_integer_(int64_t number) {
  tecore_value_ value = {$ANY_INT, number};
  return value;
}

static inline tecore_value_ tecore_float_(double number) {
  tecore_value_ value = {$ANY_FLOAT, 0};
  memcpy(&value.bits, &number, sizeof number);
  return value;
}

static inline tecore_value_ tecore_array_(tecore_tensor_ *tensor, const void *data, uint32_t dtype,
                                          int32_t ndim, const int64_t *shape, int optional) {
  tecore_tensor_ described = {data, 1, 0, ndim, dtype, shape, NULL, 0};
  tecore_value_ array = {$ANY_DLTENSOR, (int64_t)(intptr_t)tensor}, none = {$ANY_NONE, 0};
  *tensor = described;
  return optional && !data ? none : array;
}

/* Whether its lengths could be those of an array in memory. */
static inline int tecore_is_possible_(const tecore_tensor_ *tensor) {
  int64_t count = 1;
  for (int axis = 0; axis < tensor->ndim; axis++) {
    int64_t length = tensor->shape[axis];
    if (length < 0 || __builtin_mul_overflow(count, length ? length : 1, &count)) return 0;
  }
  return count < (int64_t)1 << 48;
}

static inline tecore_status tecore_call_(tecore_kernel_ *kernel, tecore_value_ *values,
                                         int32_t count, tecore_error *error) {
  char refusal[$MESSAGE_BYTES];
  tecore_value_ result = {$ANY_MESSAGE_BUFFER, (int64_t)(intptr_t)refusal};
  if (tecore_check_cpu(error)) return TECORE_UNSUPPORTED_CPU;
  for (int32_t i = 0; i < count; i++) {
    const tecore_tensor_ *tensor = (const tecore_tensor_ *)(intptr_t)values[i].bits;
    if (values[i].type == $ANY_DLTENSOR && !tecore_is_possible_(tensor))
      return tecore_fail_(error, TECORE_BAD_ARGUMENT, "a length is negative or too large", "");
  }
  refusal[0] = 0;
  values[count] = tecore_integer_(tecore_num_threads());
  return kernel(NULL, values, count + 1, &result) ? tecore_refused_(error, refusal) : TECORE_OK;
}

static inline int64_t tecore_floor_divide_(int64_t a, int64_t b) {
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

$QUOTA
$FUNCTIONS

#ifdef __cplusplus
}
#endif

#endif
