; Runs TVM's parallel loops on the process's OpenMP runtime, and hands Python its entry point.
; Names after a dollar sign are the indices of `abi.Host`.

@tecore_host = internal global ptr null
@crowded_launches = internal global i32 0
%job = type { ptr, ptr, i32, i32 }  ; body, closure, whether any thread failed, the caller's CPU
%team = type { ptr, i32 }           ; TVM's TVMParallelGroupEnv

define internal ptr @host_word(i64 %index) {
  %host = load ptr, ptr @tecore_host
  %at = getelementptr ptr, ptr %host, i64 %index
  %word = load ptr, ptr %at
  ret ptr %word
}

define hidden i64 @tecore_threads() {
  %fixed_word = call ptr @host_word(i64 $THREADS)
  %fixed = ptrtoint ptr %fixed_word to i64
  %follows = icmp eq i64 %fixed, 0
  br i1 %follows, label %openmp, label %done
done:
  ret i64 %fixed
openmp:
  %max_threads = call ptr @host_word(i64 $OMP_MAX_THREADS)
  %setting = call i32 %max_threads()
  %wide = sext i32 %setting to i64
  %limit_word = call ptr @host_word(i64 $THREAD_LIMIT)
  %limit = ptrtoint ptr %limit_word to i64
  %below = icmp slt i64 %wide, %limit
  %threads = select i1 %below, i64 %wide, i64 %limit
  ret i64 %threads
}

declare i32 @sched_getcpu()
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @sched_setaffinity(i32, i64, ptr)

; In a virtual machine, Linux may wake a worker on the caller's CPU while another is idle, and keep
; it there. Each then spins through the other's turn, for about 0.5 ms a launch. So a worker that
; finds itself there steps aside, and takes its affinity back at once. If no CPU is free that does
; not help, so only one in 16 such launches tries.
define internal void @leave_cpu(i32 %cpu) {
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
  call i32 @sched_setaffinity(i32 0, i64 128, ptr %allowed)
  br label %done
done:
  ret void
}

define internal void @run_member(ptr %job) {
  %team = alloca %team
  %thread_num = call ptr @host_word(i64 $OMP_THREAD_NUM)
  %num_threads = call ptr @host_word(i64 $OMP_NUM_THREADS)
  %member = call i32 %thread_num()
  %size = call i32 %num_threads()
  %here = call i32 @sched_getcpu()
  %caller_at = getelementptr %job, ptr %job, i32 0, i32 3
  %caller = load i32, ptr %caller_at
  %same = icmp eq i32 %here, %caller
  %is_worker = icmp ne i32 %member, 0
  %crowded = and i1 %same, %is_worker
  br i1 %crowded, label %leave, label %work
leave:
  call void @leave_cpu(i32 %here)
  br label %work
work:
  %size_at = getelementptr %team, ptr %team, i32 0, i32 1
  store ptr null, ptr %team
  store i32 %size, ptr %size_at
  %body = load ptr, ptr %job
  %closure_at = getelementptr %job, ptr %job, i32 0, i32 1
  %closure = load ptr, ptr %closure_at
  %status = call i32 %body(i32 %member, ptr %team, ptr %closure)
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %report, label %done
report:
  %status_at = getelementptr %job, ptr %job, i32 0, i32 2
  store atomic i32 -1, ptr %status_at monotonic, align 4
  br label %done
done:
  ret void
}

; TVMBackendParallelLaunch. The team always has one size, as libgomp ends the threads it leaves out.
define internal i32 @launch(ptr %body, ptr %closure, i32 %unused) {
  %job = alloca %job
  %closure_at = getelementptr %job, ptr %job, i32 0, i32 1
  %status_at = getelementptr %job, ptr %job, i32 0, i32 2
  store ptr %body, ptr %job
  store ptr %closure, ptr %closure_at
  store i32 0, ptr %status_at
  %cpu = call i32 @sched_getcpu()
  %cpu_at = getelementptr %job, ptr %job, i32 0, i32 3
  store i32 %cpu, ptr %cpu_at
  %threads = call i64 @tecore_threads()
  %count = trunc i64 %threads to i32
  %parallel = call ptr @host_word(i64 $GOMP_PARALLEL)
  call void %parallel(ptr @run_member, ptr %job, i32 %count, i32 0)
  %status = load i32, ptr %status_at
  ret i32 %status
}

; A METH_FASTCALL function of CPython. TIR functions cannot return a pointer.
define internal i64 @python_call(i64 %binding, i64 %arguments, i64 %count) {
  %result = alloca i64
  %result_at = ptrtoint ptr %result to i64
  %threads = call i64 @tecore_threads()
  %host = load i64, ptr @tecore_host
  call i32 @tecore_bridge(i64 %host, i64 %binding, i64 %arguments, i64 %count, i64 %threads, i64 %result_at)
  %object = load i64, ptr %result
  ret i64 %object
}

; tvm-ffi function (host, addresses): remembers the host, and gives `launch` and `python_call`.
define i32 @__tvm_ffi_tecore_attach(ptr %handle, ptr %values, i32 %count, ptr %result) {
  %host_at = getelementptr ptr, ptr %values, i64 1
  %host = load ptr, ptr %host_at
  store ptr %host, ptr @tecore_host
  %addresses_at = getelementptr ptr, ptr %values, i64 3
  %addresses = load ptr, ptr %addresses_at
  store ptr @launch, ptr %addresses
  %second = getelementptr ptr, ptr %addresses, i64 1
  store ptr @python_call, ptr %second
  ret i32 0
}
