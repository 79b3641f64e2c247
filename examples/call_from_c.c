// Runs y = linear(rms_norm(x)) from an exported library, with no Python and no tecore.
//
//   tecore build --op rms_norm linear --dtype float32 -o kernels.so
//   ./call_from_c ./kernels.so PANEL_COLUMNS DEPTH_MULTIPLE HEADER_BYTES
//
// `tecore inspect kernels.so` prints the three numbers, as the layout of pack_weights_float32.
// docs/export.md has the command that compiles this file.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tvm/ffi/c_api.h>

enum { M = 64, N = 200, K = 300, THREADS = 2 };

#define COUNT(array) (int)(sizeof(array) / sizeof(array)[0])
#define NONE ((TVMFFIAny){.type_index = kTVMFFINone})
#define INT(value) ((TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = (value)})
#define BOOL(value) ((TVMFFIAny){.type_index = kTVMFFIBool, .v_int64 = (value)})
#define FLOAT(value) ((TVMFFIAny){.type_index = kTVMFFIFloat, .v_float64 = (value)})
#define STRING(value) ((TVMFFIAny){.type_index = kTVMFFIRawStr, .v_c_str = (value)})
#define ARRAY(tensor) ((TVMFFIAny){.type_index = kTVMFFIDLTensorPtr, .v_ptr = &(tensor)})

static void check(int status) {
  if (status == 0) return;
  TVMFFIObjectHandle error = NULL;
  TVMFFIErrorMoveFromRaised(&error);
  if (error) {
    const TVMFFIErrorCell *cell = (const TVMFFIErrorCell *)((TVMFFIObject *)error + 1);
    fprintf(stderr, "%.*s: %.*s\n", (int)cell->kind.size, cell->kind.data,
            (int)cell->message.size, cell->message.data);
  }
  exit(1);
}

static TVMFFIAny call_global(const char *name, TVMFFIAny *arguments, int count) {
  TVMFFIObjectHandle function;
  TVMFFIAny result = NONE;
  check(TVMFFIFunctionGetGlobal(&(TVMFFIByteArray){name, strlen(name)}, &function));
  check(TVMFFIFunctionCall(function, arguments, count, &result));
  TVMFFIObjectDecRef(function);
  return result;
}

// A real program would look each kernel up once.
static void call_kernel(TVMFFIAny library, const char *symbol, TVMFFIAny *arguments, int count) {
  TVMFFIAny query[] = {library, STRING(symbol), BOOL(0)};
  TVMFFIAny kernel = call_global("ffi.ModuleGetFunction", query, COUNT(query)), result = NONE;
  if (kernel.type_index == kTVMFFINone) {
    fprintf(stderr, "the library has no kernel %s\n", symbol);
    exit(1);
  }
  check(TVMFFIFunctionCall(kernel.v_obj, arguments, count, &result));
  TVMFFIObjectDecRef(kernel.v_obj);
}

static DLTensor matrix(float *data, int64_t *shape) {
  return (DLTensor){data, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, NULL, 0};
}

static int64_t round_up(int64_t size, int64_t step) { return (size + step - 1) / step * step; }

int main(int argc, char **argv) {
  if (argc != 5 || atoi(argv[2]) < 1 || atoi(argv[3]) < 1 || atoi(argv[4]) < 0) {
    fprintf(stderr, "usage: %s LIBRARY PANEL_COLUMNS DEPTH_MULTIPLE HEADER_BYTES\n", argv[0]);
    return 2;
  }
  TVMFFIAny library = call_global("ffi.ModuleLoadFromFile", &STRING(argv[1]), 1);

  static float x_data[M * K], weight_data[N * K], y_data[M * N];
  for (int i = 0; i < M * K; i++) x_data[i] = i % 7 - 3;
  for (int i = 0; i < N * K; i++) weight_data[i] = i % 11 - 5;
  DLTensor x = matrix(x_data, (int64_t[]){M, K});
  DLTensor weight = matrix(weight_data, (int64_t[]){N, K});
  DLTensor y = matrix(y_data, (int64_t[]){M, N});

  // Weights are packed once. Any address will do, but a cache line's is the fastest.
  int64_t bytes = atoi(argv[4]) + round_up(N, atoi(argv[2])) * round_up(K, atoi(argv[3])) * 4;
  void *memory = aligned_alloc(64, round_up(bytes, 64));
  DLTensor panels = {memory, {kDLCPU, 0}, 1, {kDLUInt, 8, 1}, &bytes, NULL, 0};
  TVMFFIAny pack[] = {ARRAY(panels), ARRAY(weight), INT(THREADS)};
  call_kernel(library, "pack_weights_float32", pack, COUNT(pack));

  // NONE stands for the optional arrays: the norm's weight, and the bias.
  TVMFFIAny norm[] = {ARRAY(x), ARRAY(x), NONE, FLOAT(1e-6), INT(THREADS)};
  call_kernel(library, "rms_norm_float32", norm, COUNT(norm));
  TVMFFIAny linear[] = {ARRAY(y), ARRAY(x), ARRAY(panels), NONE, INT(THREADS)};
  call_kernel(library, "linear_float32", linear, COUNT(linear));

  for (int row = 0; row < M; row += M - 1)
    printf("%g %g %g\n", y_data[row * N], y_data[row * N + 1], y_data[row * N + N - 1]);
  free(memory);
  TVMFFIObjectDecRef(library.v_obj);
  return 0;
}
