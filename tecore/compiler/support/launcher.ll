; The part of a library's runtime that TIR cannot say: its variables and its functions' addresses.
; `__init__.py` fills in the names after a dollar sign.

@own_runtime = internal global [$RUNTIME_WORDS x ptr] [$RUNTIME]
@own_host = internal global [$HOST_WORDS x i64] zeroinitializer
@crowded_launches = internal global i32 0

; Kernels call through these two. They are hidden, so TVM's loader cannot put its own pool there.
@tecore_runtime = hidden global ptr @own_runtime
@__TVMBackendParallelLaunch = hidden global ptr @launch

define internal i32 @launch(ptr %body, ptr %closure, i32 %unused) {
  %runtime = load ptr, ptr @tecore_runtime
  %at = getelementptr ptr, ptr %runtime, i64 $LAUNCH
  %function = load ptr, ptr %at
  %status = call i32 %function(ptr %runtime, ptr %body, ptr %closure)
  ret i32 %status
}

declare i32 @sched_setaffinity(i32, i64, ptr)

; In a virtual machine, Linux may wake a worker on the caller's CPU while another is idle, and keep
; it there. Each then spins through the other's turn, for about 0.5 ms a launch. So a worker that
; finds itself there steps aside, and takes its affinity back at once. If no CPU is free that does
; not help, so only one in 16 such launches tries.
;
; Linux remembers the mask that a thread asked for, and keeps to it when the cpuset grows. So a
; worker that had the whole cpuset goes back to asking for every CPU.
define internal void @tecore_leave_cpu(i32 %cpu) {
  %allowed = alloca i1024, align 8
  %others = alloca i1024, align 8
  %earlier = atomicrmw add ptr @crowded_launches, i32 1 monotonic
  %turn = and i32 %earlier, 15
  %due = icmp eq i32 %turn, 0
  %in_mask = icmp ult i32 %cpu, 1024
  %wanted = and i1 %due, %in_mask
  br i1 %wanted, label %ask, label %done
ask:
  %status = call i32 @sched_getaffinity(i32 0, i64 128, ptr %allowed)
  %known = icmp eq i32 %status, 0
  br i1 %known, label %move, label %done
move:
  %mask = load i1024, ptr %allowed, align 8
  %position = zext i32 %cpu to i1024
  %bit = shl i1024 1, %position
  %rest = xor i1024 %mask, %bit
  store i1024 %rest, ptr %others, align 8
  call i32 @sched_setaffinity(i32 0, i64 128, ptr %others)
  store i1024 -1, ptr %others, align 8
  call i32 @sched_setaffinity(i32 0, i64 128, ptr %others)
  call i32 @sched_getaffinity(i32 0, i64 128, ptr %others)
  %cpuset = load i1024, ptr %others, align 8
  %was_free = icmp eq i1024 %cpuset, %mask
  br i1 %was_free, label %done, label %restore
restore:
  call i32 @sched_setaffinity(i32 0, i64 128, ptr %allowed)
  br label %done
done:
  ret void
}

; A METH_FASTCALL function of CPython. TIR functions cannot return a pointer.
define internal i64 @python_call(i64 %binding, i64 %arguments, i64 %count) {
  %result = alloca i64
  %result_at = ptrtoint ptr %result to i64
  call i32 @tecore_runtime_threads(i64 ptrtoint (ptr @own_runtime to i64), i64 %result_at)
  %threads = load i64, ptr %result
  %host = load i64, ptr getelementptr (ptr, ptr @own_runtime, i64 $HOST)
  call i32 @tecore_bridge(i64 %host, i64 %binding, i64 %arguments, i64 %count, i64 %threads, i64 %result_at)
  %object = load i64, ptr %result
  ret i64 %object
}

; tvm-ffi function (host, addresses): remembers the host, and gives `launch` and `python_call`.
; All libraries use the first one's runtime, and so share its teams and scratch memory.
define i32 @__tvm_ffi_tecore_attach(ptr %handle, ptr %values, i32 %count, ptr %result) {
  %host_at = getelementptr ptr, ptr %values, i64 1
  %host = load ptr, ptr %host_at
  store ptr %host, ptr getelementptr (ptr, ptr @own_runtime, i64 $HOST)
  %shared_at = getelementptr ptr, ptr %host, i64 $SHARED
  %earlier = load ptr, ptr %shared_at
  %first = icmp eq ptr %earlier, null
  %shared = select i1 %first, ptr @own_runtime, ptr %earlier
  store ptr %shared, ptr %shared_at
  store ptr %shared, ptr @tecore_runtime
  %addresses_at = getelementptr ptr, ptr %values, i64 3
  %addresses = load ptr, ptr %addresses_at
  store ptr @launch, ptr %addresses
  %second = getelementptr ptr, ptr %addresses, i64 1
  store ptr @python_call, ptr %second
  ret i32 0
}

; For the C header: the count of threads to give a kernel, and a way to replay a saved program.
define i64 @tecore_num_threads() {
  %result = alloca i64
  %result_at = ptrtoint ptr %result to i64
  %runtime = load i64, ptr @tecore_runtime
  call i32 @tecore_runtime_threads(i64 %runtime, i64 %result_at)
  %threads = load i64, ptr %result
  ret i64 %threads
}

; The header reads the quota, before the first kernel runs.
define void @tecore_set_quota(i64 %cores) {
  store i64 %cores, ptr getelementptr (i64, ptr @own_host, i64 $QUOTA)
  ret void
}

define i32 @tecore_replay(i64 %replay) {
  %runtime = load i64, ptr @tecore_runtime
  %status = call i32 @tecore_runtime_run_program(i64 %runtime, i64 %replay)
  ret i32 %status
}
