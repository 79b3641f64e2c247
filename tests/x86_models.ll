; Models of the AVX-512 and VNNI instructions, from Intel's pseudo-code, in portable IR.

; The real instruction also flushes denormals.
define <16 x float> @modelbf16.dpbf16ps.512(<16 x float> %acc, <32 x bfloat> %a, <32 x bfloat> %b) {
  %a.pairs = bitcast <32 x bfloat> %a to <16 x i32>
  %a.low = shl <16 x i32> %a.pairs, splat (i32 16)
  %a.high = and <16 x i32> %a.pairs, splat (i32 -65536)
  %a.even = bitcast <16 x i32> %a.low to <16 x float>
  %a.odd = bitcast <16 x i32> %a.high to <16 x float>
  %b.pairs = bitcast <32 x bfloat> %b to <16 x i32>
  %b.low = shl <16 x i32> %b.pairs, splat (i32 16)
  %b.high = and <16 x i32> %b.pairs, splat (i32 -65536)
  %b.even = bitcast <16 x i32> %b.low to <16 x float>
  %b.odd = bitcast <16 x i32> %b.high to <16 x float>
  %first = call <16 x float> @llvm.fmuladd.v16f32(<16 x float> %a.odd, <16 x float> %b.odd, <16 x float> %acc)
  %r = call <16 x float> @llvm.fmuladd.v16f32(<16 x float> %a.even, <16 x float> %b.even, <16 x float> %first)
  ret <16 x float> %r
}

define <32 x bfloat> @modelbf16.cvtne2ps2bf16.512(<16 x float> %high, <16 x float> %low) {
  %half = call <32 x float> @llvm.vector.insert.v32f32.v16f32(<32 x float> poison, <16 x float> %low, i64 0)
  %x = call <32 x float> @llvm.vector.insert.v32f32.v16f32(<32 x float> %half, <16 x float> %high, i64 16)
  %word = bitcast <32 x float> %x to <32 x i32>
  %top = lshr <32 x i32> %word, splat (i32 16)
  %odd = and <32 x i32> %top, splat (i32 1)
  %bias = add <32 x i32> %odd, splat (i32 32767)
  %rounded = add <32 x i32> %word, %bias
  %quiet = or <32 x i32> %word, splat (i32 4194304)
  %sign = and <32 x i32> %word, splat (i32 -2147483648)
  %nan = fcmp uno <32 x float> %x, %x
  %denormal = call <32 x i1> @llvm.is.fpclass.v32f32(<32 x float> %x, i32 144)
  %number = select <32 x i1> %denormal, <32 x i32> %sign, <32 x i32> %rounded
  %any = select <32 x i1> %nan, <32 x i32> %quiet, <32 x i32> %number
  %shifted = lshr <32 x i32> %any, splat (i32 16)
  %narrow = trunc <32 x i32> %shifted to <32 x i16>
  %r = bitcast <32 x i16> %narrow to <32 x bfloat>
  ret <32 x bfloat> %r
}

define <16 x i32> @model.mask.cvtps2dq.512(<16 x float> %x, <16 x i32> %other, i16 %mask, i32 %mode) {
  %whole = call <16 x float> @llvm.roundeven.v16f32(<16 x float> %x)
  %size = call <16 x float> @llvm.fabs.v16f32(<16 x float> %whole)
  %fits = fcmp olt <16 x float> %size, splat (float 2147483648.0)
  %converted = fptosi <16 x float> %whole to <16 x i32>
  %r = select <16 x i1> %fits, <16 x i32> %converted, <16 x i32> splat (i32 -2147483648)
  ret <16 x i32> %r
}

define <16 x i32> @model.pmaddw.d.512(<32 x i16> %a, <32 x i16> %b) {
  %a.words = bitcast <32 x i16> %a to <16 x i32>
  %b.words = bitcast <32 x i16> %b to <16 x i32>
  %a.top0 = shl <16 x i32> %a.words, splat (i32 0)
  %a0 = ashr <16 x i32> %a.top0, splat (i32 16)
  %b.top0 = shl <16 x i32> %b.words, splat (i32 0)
  %b0 = ashr <16 x i32> %b.top0, splat (i32 16)
  %product0 = mul <16 x i32> %a0, %b0
  %sum1 = add <16 x i32> zeroinitializer, %product0
  %a.top1 = shl <16 x i32> %a.words, splat (i32 16)
  %a1 = ashr <16 x i32> %a.top1, splat (i32 16)
  %b.top1 = shl <16 x i32> %b.words, splat (i32 16)
  %b1 = ashr <16 x i32> %b.top1, splat (i32 16)
  %product1 = mul <16 x i32> %a1, %b1
  %sum2 = add <16 x i32> %sum1, %product1
  ret <16 x i32> %sum2
}

define <8 x i32> @model.vpdpbusd.256(<8 x i32> %sum0, <32 x i8> %a, <32 x i8> %b) {
  %a.words = bitcast <32 x i8> %a to <8 x i32>
  %b.words = bitcast <32 x i8> %b to <8 x i32>
  %a.top0 = shl <8 x i32> %a.words, splat (i32 0)
  %a0 = lshr <8 x i32> %a.top0, splat (i32 24)
  %b.top0 = shl <8 x i32> %b.words, splat (i32 0)
  %b0 = ashr <8 x i32> %b.top0, splat (i32 24)
  %product0 = mul <8 x i32> %a0, %b0
  %sum1 = add <8 x i32> %sum0, %product0
  %a.top1 = shl <8 x i32> %a.words, splat (i32 8)
  %a1 = lshr <8 x i32> %a.top1, splat (i32 24)
  %b.top1 = shl <8 x i32> %b.words, splat (i32 8)
  %b1 = ashr <8 x i32> %b.top1, splat (i32 24)
  %product1 = mul <8 x i32> %a1, %b1
  %sum2 = add <8 x i32> %sum1, %product1
  %a.top2 = shl <8 x i32> %a.words, splat (i32 16)
  %a2 = lshr <8 x i32> %a.top2, splat (i32 24)
  %b.top2 = shl <8 x i32> %b.words, splat (i32 16)
  %b2 = ashr <8 x i32> %b.top2, splat (i32 24)
  %product2 = mul <8 x i32> %a2, %b2
  %sum3 = add <8 x i32> %sum2, %product2
  %a.top3 = shl <8 x i32> %a.words, splat (i32 24)
  %a3 = lshr <8 x i32> %a.top3, splat (i32 24)
  %b.top3 = shl <8 x i32> %b.words, splat (i32 24)
  %b3 = ashr <8 x i32> %b.top3, splat (i32 24)
  %product3 = mul <8 x i32> %a3, %b3
  %sum4 = add <8 x i32> %sum3, %product3
  ret <8 x i32> %sum4
}

define <16 x i32> @model.vpdpbusd.512(<16 x i32> %acc, <64 x i8> %a, <64 x i8> %b) {
  %acc0 = call <8 x i32> @llvm.vector.extract.v8i32.v16i32(<16 x i32> %acc, i64 0)
  %a0 = call <32 x i8> @llvm.vector.extract.v32i8.v64i8(<64 x i8> %a, i64 0)
  %b0 = call <32 x i8> @llvm.vector.extract.v32i8.v64i8(<64 x i8> %b, i64 0)
  %half0 = call <8 x i32> @model.vpdpbusd.256(<8 x i32> %acc0, <32 x i8> %a0, <32 x i8> %b0)
  %r0 = call <16 x i32> @llvm.vector.insert.v16i32.v8i32(<16 x i32> poison, <8 x i32> %half0, i64 0)
  %acc1 = call <8 x i32> @llvm.vector.extract.v8i32.v16i32(<16 x i32> %acc, i64 8)
  %a1 = call <32 x i8> @llvm.vector.extract.v32i8.v64i8(<64 x i8> %a, i64 32)
  %b1 = call <32 x i8> @llvm.vector.extract.v32i8.v64i8(<64 x i8> %b, i64 32)
  %half1 = call <8 x i32> @model.vpdpbusd.256(<8 x i32> %acc1, <32 x i8> %a1, <32 x i8> %b1)
  %r1 = call <16 x i32> @llvm.vector.insert.v16i32.v8i32(<16 x i32> %r0, <8 x i32> %half1, i64 8)
  ret <16 x i32> %r1
}

define <32 x i16> @model.pmaddubs.w.512(<64 x i8> %a, <64 x i8> %b) {
  %a0 = call <32 x i8> @llvm.vector.extract.v32i8.v64i8(<64 x i8> %a, i64 0)
  %b0 = call <32 x i8> @llvm.vector.extract.v32i8.v64i8(<64 x i8> %b, i64 0)
  %half0 = call <16 x i16> @llvm.x86.avx2.pmadd.ub.sw(<32 x i8> %a0, <32 x i8> %b0)
  %r0 = call <32 x i16> @llvm.vector.insert.v32i16.v16i16(<32 x i16> poison, <16 x i16> %half0, i64 0)
  %a1 = call <32 x i8> @llvm.vector.extract.v32i8.v64i8(<64 x i8> %a, i64 32)
  %b1 = call <32 x i8> @llvm.vector.extract.v32i8.v64i8(<64 x i8> %b, i64 32)
  %half1 = call <16 x i16> @llvm.x86.avx2.pmadd.ub.sw(<32 x i8> %a1, <32 x i8> %b1)
  %r1 = call <32 x i16> @llvm.vector.insert.v32i16.v16i16(<32 x i16> %r0, <16 x i16> %half1, i64 16)
  ret <32 x i16> %r1
}

define <64 x i8> @model.pshuf.b.512(<64 x i8> %a, <64 x i8> %b) {
  %a0 = call <32 x i8> @llvm.vector.extract.v32i8.v64i8(<64 x i8> %a, i64 0)
  %b0 = call <32 x i8> @llvm.vector.extract.v32i8.v64i8(<64 x i8> %b, i64 0)
  %half0 = call <32 x i8> @llvm.x86.avx2.pshuf.b(<32 x i8> %a0, <32 x i8> %b0)
  %r0 = call <64 x i8> @llvm.vector.insert.v64i8.v32i8(<64 x i8> poison, <32 x i8> %half0, i64 0)
  %a1 = call <32 x i8> @llvm.vector.extract.v32i8.v64i8(<64 x i8> %a, i64 32)
  %b1 = call <32 x i8> @llvm.vector.extract.v32i8.v64i8(<64 x i8> %b, i64 32)
  %half1 = call <32 x i8> @llvm.x86.avx2.pshuf.b(<32 x i8> %a1, <32 x i8> %b1)
  %r1 = call <64 x i8> @llvm.vector.insert.v64i8.v32i8(<64 x i8> %r0, <32 x i8> %half1, i64 32)
  ret <64 x i8> %r1
}

define <32 x i16> @model.permvar.hi.512(<32 x i16> %table, <32 x i16> %codes) {
start:
  %entries = and <32 x i16> %codes, splat (i16 31)
  br label %lane
lane:
  %n = phi i32 [ 0, %start ], [ %next, %lane ]
  %before = phi <32 x i16> [ poison, %start ], [ %r, %lane ]
  %entry = extractelement <32 x i16> %entries, i32 %n
  %word = extractelement <32 x i16> %table, i16 %entry
  %r = insertelement <32 x i16> %before, i16 %word, i32 %n
  %next = add i32 %n, 1
  %done = icmp eq i32 %next, 32
  br i1 %done, label %end, label %lane
end:
  ret <32 x i16> %r
}
