; x86 instructions whose operands TIR cannot type. TVM inlines each of these into its caller.

declare <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float>, <32 x bfloat>, <32 x bfloat>)
define <16 x float> @tecore_dpbf16ps(<16 x float> %acc, <16 x i32> %a, <32 x i16> %b) {
  %x = bitcast <16 x i32> %a to <32 x bfloat>
  %y = bitcast <32 x i16> %b to <32 x bfloat>
  %r = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float> %acc, <32 x bfloat> %x, <32 x bfloat> %y)
  ret <16 x float> %r
}

declare <32 x bfloat> @llvm.x86.avx512bf16.cvtne2ps2bf16.512(<16 x float>, <16 x float>)
define <32 x i16> @tecore_cvtne2ps2bf16(<32 x float> %x) {
  %low = call <16 x float> @llvm.vector.extract.v16f32.v32f32(<32 x float> %x, i64 0)
  %high = call <16 x float> @llvm.vector.extract.v16f32.v32f32(<32 x float> %x, i64 16)
  %narrow = call <32 x bfloat> @llvm.x86.avx512bf16.cvtne2ps2bf16.512(<16 x float> %high, <16 x float> %low)
  %r = bitcast <32 x bfloat> %narrow to <32 x i16>
  ret <32 x i16> %r
}

declare <16 x float> @llvm.vector.extract.v16f32.v32f32(<32 x float>, i64)

; The conversion flushes denormals, so callers that must keep them look for zeros in its result.
; If LLVM saw where that came from, it would widen each lane to compare it as a float.
define i32 @tecore_zero_lanes(<32 x i16> %narrowed) {
  %x = call <32 x i16> asm "", "=v,0"(<32 x i16> %narrowed) nounwind memory(none)
  %magnitude = and <32 x i16> %x, splat (i16 32767)
  %zero = icmp eq <32 x i16> %magnitude, zeroinitializer
  %r = bitcast <32 x i1> %zero to i32
  ret i32 %r
}

declare <16 x i32> @llvm.x86.avx512.mask.cvtps2dq.512(<16 x float>, <16 x i32>, i16, i32)
define <16 x i32> @tecore_cvtps2dq(<16 x float> %x) {
  %r = call <16 x i32> @llvm.x86.avx512.mask.cvtps2dq.512(<16 x float> %x, <16 x i32> zeroinitializer, i16 -1, i32 4)
  ret <16 x i32> %r
}

declare <8 x i32> @llvm.x86.avx512.vpdpbusd.256(<8 x i32>, <32 x i8>, <32 x i8>)
define <8 x i32> @tecore_dpbusd8(<8 x i32> %acc, <8 x i32> %a, <32 x i8> %b) {
  %x = bitcast <8 x i32> %a to <32 x i8>
  %r = call <8 x i32> @llvm.x86.avx512.vpdpbusd.256(<8 x i32> %acc, <32 x i8> %x, <32 x i8> %b)
  ret <8 x i32> %r
}

declare <16 x i32> @llvm.x86.avx512.vpdpbusd.512(<16 x i32>, <64 x i8>, <64 x i8>)
define <16 x i32> @tecore_dpbusd16(<16 x i32> %acc, <16 x i32> %a, <64 x i8> %b) {
  %x = bitcast <16 x i32> %a to <64 x i8>
  %r = call <16 x i32> @llvm.x86.avx512.vpdpbusd.512(<16 x i32> %acc, <64 x i8> %x, <64 x i8> %b)
  ret <16 x i32> %r
}

; The empty assembly hides each sum, or LLVM regroups the unrolled additions and spills.
declare <4 x i32> @llvm.x86.sse2.pmadd.wd(<8 x i16>, <8 x i16>)
define <4 x i32> @tecore_pmaddwd4(<4 x i32> %acc, <4 x i32> %a, <8 x i16> %b) {
  %x = bitcast <4 x i32> %a to <8 x i16>
  %pairs = call <4 x i32> @llvm.x86.sse2.pmadd.wd(<8 x i16> %x, <8 x i16> %b)
  %sum = add <4 x i32> %acc, %pairs
  %r = call <4 x i32> asm "", "=v,0"(<4 x i32> %sum) nounwind memory(none)
  ret <4 x i32> %r
}

declare <8 x i32> @llvm.x86.avx2.pmadd.wd(<16 x i16>, <16 x i16>)
define <8 x i32> @tecore_pmaddwd8(<8 x i32> %acc, <8 x i32> %a, <16 x i16> %b) {
  %x = bitcast <8 x i32> %a to <16 x i16>
  %pairs = call <8 x i32> @llvm.x86.avx2.pmadd.wd(<16 x i16> %x, <16 x i16> %b)
  %sum = add <8 x i32> %acc, %pairs
  %r = call <8 x i32> asm "", "=v,0"(<8 x i32> %sum) nounwind memory(none)
  ret <8 x i32> %r
}

declare <16 x i32> @llvm.x86.avx512.pmaddw.d.512(<32 x i16>, <32 x i16>)
define <16 x i32> @tecore_pmaddwd16(<16 x i32> %acc, <16 x i32> %a, <32 x i16> %b) {
  %x = bitcast <16 x i32> %a to <32 x i16>
  %pairs = call <16 x i32> @llvm.x86.avx512.pmaddw.d.512(<32 x i16> %x, <32 x i16> %b)
  %sum = add <16 x i32> %acc, %pairs
  %r = call <16 x i32> asm "", "=v,0"(<16 x i32> %sum) nounwind memory(none)
  ret <16 x i32> %r
}

; These add in place. Free to choose a register for each sum, LLVM scatters a full tile's
; accumulators until it spills. A first sum, which is added to zero, needs no addition.
declare i1 @llvm.is.constant.v8i32(<8 x i32>)
define <8 x i32> @tecore_paddw8(<8 x i32> %acc, <8 x i32> %products) {
  %halves = bitcast <8 x i32> %acc to <16 x i16>
  %pairs = bitcast <8 x i32> %products to <16 x i16>
  %sum = add <16 x i16> %halves, %pairs
  %first = bitcast <16 x i16> %sum to <8 x i32>
  %later = call <8 x i32> asm "vpaddw $2, $0, $0", "=x,0,x"(<8 x i32> %acc, <8 x i32> %products) nounwind willreturn memory(none)
  %is_first = call i1 @llvm.is.constant.v8i32(<8 x i32> %acc)
  %r = select i1 %is_first, <8 x i32> %first, <8 x i32> %later
  ret <8 x i32> %r
}

define <8 x i32> @tecore_paddd8(<8 x i32> %acc, <8 x i32> %products) {
  %first = add <8 x i32> %acc, %products
  %later = call <8 x i32> asm "vpaddd $2, $0, $0", "=x,0,x"(<8 x i32> %acc, <8 x i32> %products) nounwind willreturn memory(none)
  %is_first = call i1 @llvm.is.constant.v8i32(<8 x i32> %acc)
  %r = select i1 %is_first, <8 x i32> %first, <8 x i32> %later
  ret <8 x i32> %r
}

declare <16 x i16> @llvm.x86.avx2.pmadd.ub.sw(<32 x i8>, <32 x i8>)
define <8 x i32> @tecore_pmaddubsw8(<8 x i32> %acc, <32 x i8> %unsigned, <32 x i8> %signed) {
  %pairs = call <16 x i16> @llvm.x86.avx2.pmadd.ub.sw(<32 x i8> %unsigned, <32 x i8> %signed)
  %products = bitcast <16 x i16> %pairs to <8 x i32>
  %r = call <8 x i32> @tecore_paddw8(<8 x i32> %acc, <8 x i32> %products)
  ret <8 x i32> %r
}

define <8 x i32> @tecore_pmaddwd_in_place8(<8 x i32> %acc, <8 x i32> %a, <16 x i16> %b) {
  %x = bitcast <8 x i32> %a to <16 x i16>
  %products = call <8 x i32> @llvm.x86.avx2.pmadd.wd(<16 x i16> %x, <16 x i16> %b)
  %r = call <8 x i32> @tecore_paddd8(<8 x i32> %acc, <8 x i32> %products)
  ret <8 x i32> %r
}

declare <32 x i16> @llvm.x86.avx512.pmaddubs.w.512(<64 x i8>, <64 x i8>)
define <16 x i32> @tecore_pmaddubsw16(<16 x i32> %acc, <64 x i8> %unsigned, <64 x i8> %signed) {
  %halves = bitcast <16 x i32> %acc to <32 x i16>
  %pairs = call <32 x i16> @llvm.x86.avx512.pmaddubs.w.512(<64 x i8> %unsigned, <64 x i8> %signed)
  %sum = add <32 x i16> %halves, %pairs
  %words = bitcast <32 x i16> %sum to <16 x i32>
  %r = call <16 x i32> asm "", "=v,0"(<16 x i32> %words) nounwind memory(none)
  ret <16 x i32> %r
}

declare <32 x i16> @llvm.x86.avx512.permvar.hi.512(<32 x i16>, <32 x i16>)
define <32 x i16> @tecore_permw(<32 x i16> %table, <32 x i16> %codes) {
  %r = call <32 x i16> @llvm.x86.avx512.permvar.hi.512(<32 x i16> %table, <32 x i16> %codes)
  ret <32 x i16> %r
}

declare <16 x i8> @llvm.x86.ssse3.pshuf.b.128(<16 x i8>, <16 x i8>)
define <16 x i8> @tecore_pshufb16(<16 x i8> %table, <16 x i8> %codes) {
  %r = call <16 x i8> @llvm.x86.ssse3.pshuf.b.128(<16 x i8> %table, <16 x i8> %codes)
  ret <16 x i8> %r
}

declare <32 x i8> @llvm.x86.avx2.pshuf.b(<32 x i8>, <32 x i8>)
define <32 x i8> @tecore_pshufb32(<32 x i8> %table, <32 x i8> %codes) {
  %r = call <32 x i8> @llvm.x86.avx2.pshuf.b(<32 x i8> %table, <32 x i8> %codes)
  ret <32 x i8> %r
}

declare <64 x i8> @llvm.x86.avx512.pshuf.b.512(<64 x i8>, <64 x i8>)
define <64 x i8> @tecore_pshufb64(<64 x i8> %table, <64 x i8> %codes) {
  %r = call <64 x i8> @llvm.x86.avx512.pshuf.b.512(<64 x i8> %table, <64 x i8> %codes)
  ret <64 x i8> %r
}

define <4 x i32> @tecore_pin4(<4 x i32> %value) {
  %r = call <4 x i32> asm sideeffect "", "=v,0"(<4 x i32> %value) nounwind memory(inaccessiblemem: readwrite)
  ret <4 x i32> %r
}

define <8 x i32> @tecore_pin8(<8 x i32> %value) {
  %r = call <8 x i32> asm sideeffect "", "=v,0"(<8 x i32> %value) nounwind memory(inaccessiblemem: readwrite)
  ret <8 x i32> %r
}

define <16 x i32> @tecore_pin16(<16 x i32> %value) {
  %r = call <16 x i32> asm sideeffect "", "=v,0"(<16 x i32> %value) nounwind memory(inaccessiblemem: readwrite)
  ret <16 x i32> %r
}

define i32 @tecore_forget_memory() {
  call void asm sideeffect "", "~{memory}"() nounwind
  ret i32 0
}

; Volatile, so that LLVM never merges one with a plain store and drops the hint.
define i32 @tecore_stream4(i64 %address, <4 x i32> %value) {
  %p = inttoptr i64 %address to ptr
  store volatile <4 x i32> %value, ptr %p, align 16, !nontemporal !0
  ret i32 0
}

define i32 @tecore_stream8(i64 %address, <8 x i32> %value) {
  %p = inttoptr i64 %address to ptr
  store volatile <8 x i32> %value, ptr %p, align 32, !nontemporal !0
  ret i32 0
}

define i32 @tecore_stream16(i64 %address, <16 x i32> %value) {
  %p = inttoptr i64 %address to ptr
  store volatile <16 x i32> %value, ptr %p, align 64, !nontemporal !0
  ret i32 0
}
!0 = !{i32 1}
