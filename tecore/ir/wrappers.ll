; What TIR cannot say, on every target. TVM inlines each of these into its caller.

declare i32 @snprintf(ptr, i64, ptr, ...)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)

; The address of an `abi.Runtime`. The library's launcher defines it.
@tecore_runtime = linkonce global i64 0

define i64 @tecore_runtime_address() {
  %address = load i64, ptr @tecore_runtime
  ret i64 %address
}

define i64 @tecore_word(i64 %record, i64 %index) {
  %p = inttoptr i64 %record to ptr
  %at = getelementptr i64, ptr %p, i64 %index
  %word = load i64, ptr %at
  ret i64 %word
}

define i64 @tecore_acquire(i64 %address) {
  %p = inttoptr i64 %address to ptr
  %word = load atomic i64, ptr %p acquire, align 8
  ret i64 %word
}

define i32 @tecore_release(i64 %address, i64 %word) {
  %p = inttoptr i64 %address to ptr
  store atomic i64 %word, ptr %p release, align 8
  ret i32 0
}

define i32 @tecore_clear(i64 %address, i64 %bytes) {
  %p = inttoptr i64 %address to ptr
  call void @llvm.memset.p0.i64(ptr %p, i8 0, i64 %bytes, i1 false)
  ret i32 0
}

; One over-aligned slot makes LLVM align the caller's whole frame, and with it every spill.
define i32 @tecore_align_frame() {
  %slot = alloca i8, align 64
  call void asm sideeffect "", "*m"(ptr elementtype(i8) %slot) nounwind
  ret i32 0
}

define i64 @tecore_opaque(i64 %value) {
  %same = call i64 asm "", "=r,0"(i64 %value) nounwind memory(none)
  ret i64 %same
}

define i64 @tecore_take_next(i64 %counter) {
  %p = inttoptr i64 %counter to ptr
  %taken = atomicrmw add ptr %p, i64 1 acq_rel
  ret i64 %taken
}

define i32 @tecore_format(i64 %buffer, i64 %size, ptr %format, i64 %a, i64 %b, i64 %c, i64 %d) {
  %p = inttoptr i64 %buffer to ptr
  %length = call i32 (ptr, i64, ptr, ...) @snprintf(ptr %p, i64 %size, ptr %format, i64 %a, i64 %b, i64 %c, i64 %d)
  ret i32 %length
}

; A call through a function's address. Both ABIs pass these in registers, so spare ones are harmless.
define i64 @tecore_invoke(i64 %function, i64 %a, i64 %b, i64 %c, i64 %d) {
  %f = inttoptr i64 %function to ptr
  %result = call i64 %f(i64 %a, i64 %b, i64 %c, i64 %d)
  ret i64 %result
}

define double @tecore_invoke_double(i64 %function, i64 %a) {
  %f = inttoptr i64 %function to ptr
  %result = call double %f(i64 %a)
  ret double %result
}

; TIR types a string constant as a string, which no parameter can have.
define ptr @tecore_string(ptr %string) {
  ret ptr %string
}
