; Arm instructions that TIR cannot express. TVM inlines each into its caller.

declare <4 x float> @llvm.aarch64.neon.bfmmla(<4 x float>, <8 x bfloat>, <8 x bfloat>)
define <4 x float> @tecore_bfmmla(<4 x float> %acc, <8 x i16> %a, <8 x i16> %b) {
  %x = bitcast <8 x i16> %a to <8 x bfloat>
  %y = bitcast <8 x i16> %b to <8 x bfloat>
  %r = call <4 x float> @llvm.aarch64.neon.bfmmla(<4 x float> %acc, <8 x bfloat> %x, <8 x bfloat> %y)
  ret <4 x float> %r
}

define <8 x i16> @tecore_bfcvtn(<8 x float> %x) {
  %narrow = fptrunc <8 x float> %x to <8 x bfloat>
  %r = bitcast <8 x bfloat> %narrow to <8 x i16>
  ret <8 x i16> %r
}

; The empty assembly hides each sum, or LLVM regroups the unrolled additions and spills.
define <4 x i32> @tecore_smlal(<4 x i32> %acc, <4 x i16> %a, <4 x i16> %b) {
  %products = call <4 x i32> @llvm.aarch64.neon.smull.v4i32(<4 x i16> %b, <4 x i16> %a)
  %sum = add <4 x i32> %acc, %products
  %r = call <4 x i32> asm "", "=w,0"(<4 x i32> %sum) nounwind memory(none)
  ret <4 x i32> %r
}
declare <4 x i32> @llvm.aarch64.neon.smull.v4i32(<4 x i16>, <4 x i16>)
