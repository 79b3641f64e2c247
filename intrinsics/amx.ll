; Intel's matrix tiles. These are assembly, so that a kernel which finds AMX at run time needs no
; such feature in its target. Tile numbers must be constants at each call.

@tecore_amx_state = internal global i32 0  ; 1 if it may be used, 2 if not
@tecore_amx_switch = private constant [19 x i8] c"TECORE_DISABLE_AMX\00"
declare ptr @getenv(ptr)

; Linux grants the tiles' state to a process that asks for it: arch_prctl(0x1023, 18). That says
; nothing of the products, so CPUID's leaf 7 must show AMX-BF16, AMX-TILE and AMX-INT8 (22, 24, 25).
define i32 @tecore_amx_usable() {
entry:
  %known = load atomic i32, ptr @tecore_amx_state monotonic, align 4
  %first = icmp eq i32 %known, 0
  br i1 %first, label %look, label %done
look:
  %setting = call ptr @getenv(ptr @tecore_amx_switch)
  %unset = icmp eq ptr %setting, null
  br i1 %unset, label %ask, label %read
read:
  %letter = load i8, ptr %setting
  %off = icmp eq i8 %letter, 49
  br i1 %off, label %note, label %ask
ask:
  %leaf = call {i32, i32, i32} asm sideeffect "mov %rbx, %rsi; cpuid; mov %rsi, %rbx", "={eax},={ecx},={edx},0,1,~{rsi}"(i32 7, i32 0)
  %edx = extractvalue {i32, i32, i32} %leaf, 2
  %bits = and i32 %edx, 54525952
  %present = icmp eq i32 %bits, 54525952
  %status = call i64 asm sideeffect "syscall", "={rax},{rax},{rdi},{rsi},~{rcx},~{r11},~{memory}"(i64 158, i64 4131, i64 18)
  %granted = icmp eq i64 %status, 0
  %both = and i1 %present, %granted
  %answer = select i1 %both, i32 1, i32 2
  br label %note
note:
  %found = phi i32 [2, %read], [%answer, %ask]
  store atomic i32 %found, ptr @tecore_amx_state monotonic, align 4
  br label %done
done:
  %state = phi i32 [%known, %entry], [%found, %note]
  %usable = and i32 %state, 1
  ret i32 %usable
}

define i32 @tecore_amx_save(i64 %address) {
  call void asm sideeffect "sttilecfg ($0)", "r,~{memory}"(i64 %address) nounwind
  ret i32 0
}

define i32 @tecore_amx_configure(i64 %address) {
  call void asm sideeffect "ldtilecfg ($0)", "r,~{memory}"(i64 %address) nounwind
  ret i32 0
}

define i32 @tecore_amx_zero(i64 %tile) {
  call void asm sideeffect "tilezero %tmm${0:c}", "i"(i64 %tile) nounwind
  ret i32 0
}

define i32 @tecore_amx_load(i64 %tile, i64 %address, i64 %stride) {
  call void asm sideeffect "tileloadd ($1,$2,1), %tmm${0:c}", "i,r,r,~{memory}"(i64 %tile, i64 %address, i64 %stride) nounwind
  ret i32 0
}

; For data that is read once, and should not push the rest out of L1.
define i32 @tecore_amx_stream(i64 %tile, i64 %address, i64 %stride) {
  call void asm sideeffect "tileloaddt1 ($1,$2,1), %tmm${0:c}", "i,r,r,~{memory}"(i64 %tile, i64 %address, i64 %stride) nounwind
  ret i32 0
}

define i32 @tecore_amx_store(i64 %tile, i64 %address, i64 %stride) {
  call void asm sideeffect "tilestored %tmm${0:c}, ($1,$2,1)", "i,r,r,~{memory}"(i64 %tile, i64 %address, i64 %stride) nounwind
  ret i32 0
}

define i32 @tecore_amx_tdpbf16ps(i64 %c, i64 %a, i64 %b) {
  call void asm sideeffect "tdpbf16ps %tmm${2:c}, %tmm${1:c}, %tmm${0:c}", "i,i,i"(i64 %c, i64 %a, i64 %b) nounwind
  ret i32 0
}

define i32 @tecore_amx_tdpbsud(i64 %c, i64 %a, i64 %b) {
  call void asm sideeffect "tdpbsud %tmm${2:c}, %tmm${1:c}, %tmm${0:c}", "i,i,i"(i64 %c, i64 %a, i64 %b) nounwind
  ret i32 0
}

define i32 @tecore_amx_tdpbusd(i64 %c, i64 %a, i64 %b) {
  call void asm sideeffect "tdpbusd %tmm${2:c}, %tmm${1:c}, %tmm${0:c}", "i,i,i"(i64 %c, i64 %a, i64 %b) nounwind
  ret i32 0
}
