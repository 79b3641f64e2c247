; Arm instructions on bfloat, a type that TVM cannot emit. TVM inlines each into its caller.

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
